# Figures 2 and 5 of Zhang et al., on the teacher: does a smaller ε converge faster, or lower?
title: Convergence against the level of ε
config: dqn/teacher
settings:
  # Q* + 0.5. Q* + 2 is outside the basin: from there every ε stalls at an error of 0.35.
  model.network.initial_center: [[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 9]]
  model.network.initial_distance: 0
  data.total_env_steps: 40_000 # 10 outer loops
  trainer.val_check_interval: 1.0
grid:
  ε:
    0.01: {epsilon.start: 0.01, epsilon.end: 0.01}
    0.1: {epsilon.start: 0.1, epsilon.end: 0.1}
    0.5: {epsilon.start: 0.5, epsilon.end: 0.5}
    1.0: {epsilon.start: 1.0, epsilon.end: 1.0}
seeds: 10
curves: outer_loop/q_error
measure:
  rate: {scalar: outer_loop/q_error, reduce: rate, points: [0, 3]}
  floor: {scalar: outer_loop/q_error, reduce: mean, points: [-3, null]}
