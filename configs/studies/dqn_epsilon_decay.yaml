# Figure 3 of Zhang et al., on the chain.
title: Decaying ε against fixed ε
config: dqn/chain
settings:
  trainer.val_check_interval: 1.0
variants:
  decaying:
  fixed 0.1: {epsilon.start: 0.1, epsilon.end: 0.1}
  fixed 0: {epsilon.start: 0, epsilon.end: 0}
seeds: 10
curves: outer_loop/suboptimal_share
measure:
  share_of_runs_optimal: {scalar: outer_loop/suboptimal_share, at_most: 0}
