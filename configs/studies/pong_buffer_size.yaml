# Figure 1 of Zhang et al., at the paper's scale.
# 20 trials of up to 400,000 updates. At 40 ms each, that is 90 hours of one CPU core.
title: Pong against the buffer size N
config: dqn/pong_paper
grid:
  data.buffer_size: [400, 625, 1_000, 2_500]
seeds: 5
x_scale: inverse_sqrt
curves: val/return
measure:
  test_error: {scalar: test/return, distance_to: 21}
