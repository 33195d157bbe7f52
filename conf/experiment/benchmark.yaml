# @package _global_
experiment:
  name: benchmark

benchmark:
  workloads: null  # such as [G1,G2]; null: the G workloads on a GPU, the C workloads on a CPU
  sizes: [1B, 8B]  # of the random models that the G workloads use
  repeats: 3
