# Eq. 18 of Zhang et al., on the teacher: does more exploration converge from further away?
title: Convergence from distance 8, against ε
config: dqn/teacher
settings:
  model.network.initial_distance: 8
  data.env_steps_per_collect: 1_000
  data.total_env_steps: 12_000 # 12 outer loops
  trainer.val_check_interval: 1.0
grid:
  ε:
    0.0: {epsilon.start: 0.0, epsilon.end: 0.0}
    0.1: {epsilon.start: 0.1, epsilon.end: 0.1}
    0.5: {epsilon.start: 0.5, epsilon.end: 0.5}
    1.0: {epsilon.start: 1.0, epsilon.end: 1.0}
seeds: 20
curves: outer_loop/q_error
measure:
  # The floor at this N is about 0.04.
  share_converged: {scalar: outer_loop/q_error, at_most: 0.15}
