# Figure 3 of Zhang et al., at the paper's scale.
# 15 trials of up to 400,000 updates. At 40 ms each, that is 70 hours of one CPU core.
title: Decaying ε against fixed ε on Pong
config: dqn/pong_paper
variants:
  decaying:
  fixed 0.1: {epsilon.start: 0.1, epsilon.end: 0.1}
  fixed 0: {epsilon.start: 0, epsilon.end: 0}
seeds: 5
curves: val/return
measure:
  test_score: test/return
