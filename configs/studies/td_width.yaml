# Theorem 4 of Cayci et al.: the error falls with the width, and the drift stays bounded.
title: Neural TD against the width m, on Sphere
config: td/sphere
settings:
  trainer.val_check_interval: 1.0
  trainer.log_every_n_steps: 1_000
grid:
  model.width: [16, 64, 256, 1_024, 4_096]
seeds: 10
x_scale: log
measure:
  error: val/error
  drift: train/drift
