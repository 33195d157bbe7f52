defaults:
  - /decoding/accuracy/vote_4@_here_
  - _self_

base:
  n: 8
