defaults:
  - /decoding/best_of_n@_here_
  - _self_

scorer:
  _target_: decodelab.experiments.data.sums.calculator
base:
  n: 4
  temperature: 0.6
