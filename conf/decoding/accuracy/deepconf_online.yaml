defaults:
  - /decoding/accuracy/deepconf@_here_
  - _self_

warmup: 4
