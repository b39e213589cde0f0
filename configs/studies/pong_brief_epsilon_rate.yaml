# Figure 2 of Zhang et al., in minutes a trial.
title: Convergence on Pong against the starting ε
config: dqn/pong_brief
settings: {data.buffer_size: 40_000}
grid:
  epsilon.start: [0.2, 0.6, 1.0]
seeds: [101, 102, 103]
curves: train/return
measure:
  mean_training_score: {scalar: train/return, reduce: mean}
  test_score: test/return
