defaults:
  - sampling@sampling
  - _self_

_target_: decodelab.DeepConf
extract:
  _target_: decodelab.experiments.metrics.last_number
n: 16  # the authors use 256
keep: 0.9  # the share of the traces that vote
warmup: null  # null: offline
window: 8  # the authors use 2048, for traces of many thousands of tokens
top_k: 20
measure: lowest  # offline also bottom_tenth, last or mean
sampling:
  temperature: 0.6
  top_p: 0.95
