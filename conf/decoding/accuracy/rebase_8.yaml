defaults:
  - /decoding/accuracy/rebase_4@_here_
  - _self_

n: 8
