defaults:
  - /decoding/accuracy/deepconf_4@_here_
  - _self_

n: 8
warmup: 4
