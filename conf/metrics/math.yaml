defaults:
  - answers
  - _self_

match:
  extract: {_target_: decodelab.experiments.metrics.math_answer}
