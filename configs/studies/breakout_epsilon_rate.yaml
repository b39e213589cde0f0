# Figure 5 of Zhang et al., at the paper's scale.
# 15 trials of up to 400,000 updates. At 40 ms each, that is 70 hours of one CPU core.
title: Convergence on Breakout against the starting ε
config: dqn/breakout_paper
grid:
  epsilon.start: [0.2, 0.6, 1.0]
seeds: 5
curves: val/return
measure:
  mean_score: {scalar: val/return, reduce: mean} # Breakout has no attainable best to converge to.
