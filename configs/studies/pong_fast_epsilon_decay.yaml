# The three arms of Figure 3 of Zhang et al., with the fast recipe and not the paper's protocol.
title: Decaying ε against fixed ε on Pong, with the fast recipe
config: dqn/pong
settings:
  data.total_env_steps: 150_000
  data.val_episodes: 1
  trainer.val_check_interval: 0.1
variants:
  decaying:
  fixed 0.1: {epsilon.start: 0.1, epsilon.end: 0.1}
  fixed 0: {epsilon.start: 0, epsilon.end: 0}
seeds: 2
curves: [train/return, val/return]
measure:
  test_score: test/return
