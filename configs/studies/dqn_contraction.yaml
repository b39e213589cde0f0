# Theorem 1 of Zhang et al., on the teacher: does each outer loop shrink the error by γ?
title: Contraction against γ
config: dqn/teacher
settings:
  model.network.initial_center: [[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 9]] # Q* + 0.5
  model.network.initial_distance: 0
  data.env_steps_per_collect: 16_000
  data.total_env_steps: 32_000 # Two outer loops, after which γ = 0.3 is near its floor
  trainer.val_check_interval: 1.0
grid:
  γ:
    0.3: {model.gamma: 0.3, data.env_kwargs.gamma: 0.3}
    0.5: {model.gamma: 0.5, data.env_kwargs.gamma: 0.5}
    0.7: {model.gamma: 0.7, data.env_kwargs.gamma: 0.7}
    0.9: {model.gamma: 0.9, data.env_kwargs.gamma: 0.9}
seeds: 10
curves: outer_loop/q_error
measure:
  rate: {scalar: outer_loop/q_error, reduce: rate}
