# Twenty trials of about seven minutes each.
title: What each part gives dqn/atari_fast, in 100,000 env steps
config: dqn/atari_fast
settings:
  data.total_env_steps: 100_000
  epsilon.budget_share: 0.3
  data.val_episodes: 1
  data.test_episodes: 16
  trainer.val_check_interval: 1.0 # So best.ckpt is the last model.
grid:
  data.env: [ALE/Breakout-v5, ALE/Boxing-v5]
variants:
  whole:
  no shift: {model.augmentation: null}
  plain frames: {model.network.frame_differences: false, model.network.pixel_scale: 255}
  uniform replay: {data.sampler: null}
  IQN:
    model.distribution: {class_path: lightning_rl.distributions.ImplicitQuantiles}
seeds: [201, 202]
measure:
  test_score: test/return
  training_score: {scalar: train/return, reduce: mean}
