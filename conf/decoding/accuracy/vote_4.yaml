defaults:
  - /decoding/majority_vote@_here_
  - _self_

base:
  n: 4
  temperature: 0.6
