# One recipe for any env, which `fit --data.env ID` uses. The numbers that depend on the budget and
# on the env are derived when this config is named; a copy of it keeps those written here.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.Encoders
      init_args: {hidden_sizes: [128, 128]}
    gamma: 0.99
    target_rule: double
    loss: squared
    dueling: true
    scale_observations: true
    scale_rewards: true
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    total_env_steps: 100_000
    counts: total
    observations: structured
    action_masks: any
    num_envs: 8
    env_steps_per_collect: 8
    batch_size: 128
    n_step: 8
    cut_at_exploration: true
    test_episodes: 100
target_update:
  every_n_updates: 50
epsilon:
  start: 1.0
  end: 0.05
  env_steps: 30_000
