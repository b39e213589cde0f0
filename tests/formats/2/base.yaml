model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.MLP
      init_args: {hidden_sizes: [4]}
data:
  class_path: lightning_rl.OnlineDataModule
  init_args: {env: CartPole-v1, total_env_steps: 64, warmup_env_steps: 32, batch_size: 4, val_episodes: 2}
target_update: {every_n_updates: 3}
trainer: {accelerator: cpu, val_check_interval: 0.5}
