defaults:
  - /decoding/deepconf@_here_
  - _self_

n: 4
keep: 0.5
window: 10  # about one line
sampling:
  top_p: 1.0
