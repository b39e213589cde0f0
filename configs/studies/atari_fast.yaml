# Eight trials of about 20 minutes each.
title: One recipe on four games, with sticky actions
config: dqn/atari_fast
grid:
  data.env: [ALE/Pong-v5, ALE/Breakout-v5, ALE/Boxing-v5, ALE/Freeway-v5]
across: data.env
seeds: [201, 202]
curves: train/return
measure:
  test_score: test/return
  training_score: {scalar: train/return, reduce: mean}
  human_normalised: test/human_normalised
