defaults:
  - /decoding/power_sampling@_here_
  - _self_

moves: 8
