defaults:
  - sampling@sampling
  - _self_

_target_: decodelab.REBASE
scorer:
  _target_: decodelab.decoding.verifier_search.mean_probability
n: 16
balance_temperature: 0.2
delimiter: "\n\n"
aggregate: last  # or min, or product
extract:  # null: rank by reward, without a vote
  _target_: decodelab.experiments.metrics.last_number
