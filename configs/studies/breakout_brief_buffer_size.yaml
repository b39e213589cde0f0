# Figure 4 of Zhang et al., in minutes a trial.
title: Breakout against the buffer size N
config: dqn/breakout_brief
settings: {epsilon.start: 1.0}
grid:
  data.buffer_size: [2_500, 10_000, 40_000]
seeds: [101, 102, 103]
x_scale: inverse_sqrt
curves: train/return
measure:
  mean_training_score: {scalar: train/return, reduce: mean}
  test_score: test/return
