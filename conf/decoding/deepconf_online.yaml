defaults:
  - deepconf
  - _self_

warmup: 4  # the authors use 16
