# @package _global_
# Accuracy against compute, on generated sums.
defaults:
  - override /metrics: answers
  - _self_

experiment:
  name: decode

model:
  chat_template: false

data:
  dataset:
    _target_: decodelab.experiments.data.sums.problems
    count: 100
    seed: 0
  template: |
    Q: 4 + 9 + 3 + 6
    4 + 9 = 13
    13 + 3 = 16
    16 + 6 = 22.

    Q: 5 + 2 + 8 + 4
    5 + 2 = 7
    7 + 8 = 15
    15 + 4 = 19.

    Q: 8 + 6 + 7 + 5
    8 + 6 = 14
    14 + 7 = 21
    21 + 5 = 26.

    Q: {prompt}

generation:
  max_new_tokens: 36
  stop_strings: ["."]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      decoding: >-
        greedy,accuracy/sampling,accuracy/vote_4,accuracy/rebase_4,accuracy/power_sampling,accuracy/deepconf_4,
        accuracy/best_of_4,accuracy/vote_8,accuracy/rebase_8,accuracy/deepconf_online_8
