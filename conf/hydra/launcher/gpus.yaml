# Joblib's launcher, with a process for each visible GPU.
defaults:
  - joblib

n_jobs: ${visible_gpus:}
batch_size: 1
