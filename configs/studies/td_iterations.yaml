# Theorem 4 of Cayci et al.: the error falls with the number of samples T.
title: Neural TD against the number of samples T, on Sphere
config: td/sphere
settings:
  trainer.val_check_interval: 1.0
  trainer.log_every_n_steps: 1_000
grid:
  T:
    1_000: {data.total_env_steps: 1_000}
    4_000: {data.total_env_steps: 4_000}
    16_000: {data.total_env_steps: 16_000}
    64_000: {data.total_env_steps: 64_000}
seeds: 10
x_scale: log
measure:
  error: val/error
  drift: train/drift
