defaults:
  - beam_hf
  - sampling@sampling
  - _self_
