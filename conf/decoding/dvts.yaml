defaults:
  - sampling@sampling
  - _self_

_target_: decodelab.DVTS
scorer:
  _target_: decodelab.decoding.verifier_search.mean_probability
n: 16
samples: 4  # steps that each of the n / samples subtrees draws in a round
max_rounds: 40
delimiter: "\n\n"
answer_mark: '\boxed{'
aggregate: last  # or min, or product
extract: null  # null: rank by reward; with a _target_, by a vote on its answers
sampling:
  temperature: 0.8
