# How dqn/pong does on seeds that it was not tuned on.
title: dqn/pong on three seeds
config: dqn/pong
seeds: [11, 12, 13]
curves: [val/return, train/return]
measure:
  test_score: test/return
