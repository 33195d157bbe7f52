defaults:
  - basic
  - _self_

wer:
  _target_: decodelab.experiments.metrics.Wer
  normalize: true  # false: case and punctuation count
