# Figures 1 and 4 of Zhang et al., on the teacher: does the error fall as 1/√N?
title: Error against the number N of fresh samples in an outer loop
config: dqn/teacher
settings:
  trainer.val_check_interval: 1.0
grid:
  N: # 14 outer loops each
    250: {data.env_steps_per_collect: 250, data.total_env_steps: 3_500}
    1_000: {data.env_steps_per_collect: 1_000, data.total_env_steps: 14_000}
    4_000: {data.env_steps_per_collect: 4_000, data.total_env_steps: 56_000}
    16_000: {data.env_steps_per_collect: 16_000, data.total_env_steps: 224_000}
seeds: 10
x_scale: log
measure:
  q_error: {scalar: outer_loop/q_error, reduce: mean, points: [-7, null]}
