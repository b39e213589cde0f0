# Lemma 1 of Zhang et al., on the teacher: does the heavy ball help when an outer loop is short?
title: Momentum, with 20 updates in an outer loop
config: dqn/teacher
settings:
  data.updates_per_collect: 20
  target_update.every_n_updates: 20
  data.total_env_steps: 40_000 # 10 outer loops
  trainer.val_check_interval: 1.0
grid:
  model.optimizer.momentum: [0.0, 0.5, 0.8, 0.9]
seeds: 10
curves: outer_loop/weight_error
measure:
  weight_error_after_3_loops: {scalar: outer_loop/weight_error, points: [0, 4]}
  weight_error_after_10_loops: outer_loop/weight_error
