# Figure 1 of Zhang et al., in minutes a trial.
title: Pong against the buffer size N
config: dqn/pong_brief
settings: {epsilon.start: 1.0}
grid:
  data.buffer_size: [2_500, 10_000, 40_000]
seeds: [101, 102, 103]
x_scale: inverse_sqrt
curves: train/return
measure:
  mean_training_score: {scalar: train/return, reduce: mean}
  test_error: {scalar: test/return, distance_to: 21}
