# @package _global_
experiment:
  name: benchmark

benchmark:
  workloads: null  # such as [G1,F2,L4,P5,S]; null: the C workloads on a CPU, and all the others on a GPU
  sizes: [1B, 8B]  # of the random models that the G workloads use; G1 and G2 also take Q8-nf4, in 4 bits
  repeats: 3  # an L workload is always timed once
  shorten: 1  # divides every length of the L, P, S, T and H workloads and R2, for a quick trial
  peers: null  # any of [hf,hf_static,hf_paged,ctranslate2], or []; null: each on the workloads that it can do
  strategy:  # your own in place of the workloads', with arguments as in +benchmark.strategy.num_beams=4
    _target_: null
  saved: null  # runs' folders or metrics.json files: time nothing, and draw their plot again
