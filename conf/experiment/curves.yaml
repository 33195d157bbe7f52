# @package _global_
experiment:
  name: curves

runs: null  # the folder of one run of samples; it or this command needs metrics=answers or metrics=math
curves:
  score: mean_logprob  # for best-of-k and the weighted vote; or logprob, score or extras.NAME
  x: flops  # or tokens_forwarded, or rows
  others: null  # the folders of other methods' runs or sweeps on the same prompts
