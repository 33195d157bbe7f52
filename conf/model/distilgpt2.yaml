defaults:
  - smollm2
  - _self_

name: distilbert/distilgpt2
