# Figure 4 of Zhang et al., at the paper's scale.
# 20 trials of up to 400,000 updates. At 40 ms each, that is 90 hours of one CPU core.
title: Breakout against the buffer size N
config: dqn/breakout_paper
grid:
  data.buffer_size: [3_000, 4_500, 7_000, 10_000]
seeds: 5
x_scale: inverse_sqrt
curves: val/return
measure:
  test_score: test/return
