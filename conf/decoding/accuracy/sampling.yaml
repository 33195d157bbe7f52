defaults:
  - /decoding/sampling@_here_
  - _self_

temperature: 0.6
