defaults:
  - /decoding/rebase@_here_
  - _self_

scorer:
  _target_: decodelab.experiments.data.sums.calculator
n: 4
delimiter: "\n"
sampling:
  temperature: 0.6
