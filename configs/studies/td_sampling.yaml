# Cayci et al. assume independent samples. What does one Markov trajectory cost?
title: Independent against Markov samples, on Ring
config: td/ring
settings:
  trainer.val_check_interval: 1.0
  trainer.log_every_n_steps: 1_000
grid:
  T:
    1_000: {data.total_env_steps: 1_000}
    4_000: {data.total_env_steps: 4_000}
    16_000: {data.total_env_steps: 16_000}
  data.sampling: [iid, markov]
seeds: 10
x_scale: log
measure:
  error: val/error
