_target_: decodelab.Sampling
n: 1
seed: null  # null: each prompt's own, from the run's seed
temperature: 1.0
top_k: null
top_p: 1.0
min_p: 0.0
truncation: null
typical_p: 1.0
epsilon_cutoff: 0.0
eta_cutoff: 0.0
