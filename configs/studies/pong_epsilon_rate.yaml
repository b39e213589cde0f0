# Figure 2 of Zhang et al., at the paper's scale.
# 15 trials of up to 400,000 updates. At 40 ms each, that is 70 hours of one CPU core.
title: Convergence on Pong against the starting ε
config: dqn/pong_paper
grid:
  epsilon.start: [0.2, 0.6, 1.0]
seeds: 5
curves: val/return
measure:
  rate: {scalar: val/return, distance_to: 21, reduce: rate}
