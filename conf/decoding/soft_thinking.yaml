defaults:
  - sampling@base
  - _self_

_target_: decodelab.SoftThinking
num_tokens: 10
entropy_threshold: 0.01
patience: 256
end_of_thinking: "</think>"  # a text, or token ids
base:
  temperature: 0.6
  top_k: 30
  top_p: 0.95
  min_p: 0.001
