# Conservative Q-learning from a log. It needs only --data.source.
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
    scale_observations: true
    scale_rewards: true
    cql_alpha: 1.0
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 5.0e-4} # At 1e-3, noise in the values swamps the penalty.
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.OfflineDataModule
  init_args:
    total_updates: 6_000
    batch_size: 256
target_update:
  every_n_updates: 25
penalty_decay:
  end_factor: 0.01
trainer:
  val_check_interval: 0.1
  callbacks:
    - class_path: lightning_rl.FeatureSelection
