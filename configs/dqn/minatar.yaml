# MinAtar's Breakout; another game is --data.env MinAtar/Asterix-v1. Needs the minatar extra.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.ConvNet
      init_args:
        channels: [16]
        kernel_sizes: [3]
        strides: [1]
        hidden_sizes: [128]
        layer_norm: true
        pixel_scale: 1 # Cells are 0 or 1.
    gamma: 0.99
    target_rule: max
    dueling: true
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3, eps: 1.0e-5}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
    loss: huber
    scale_observations: false
    scale_rewards: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: MinAtar/Breakout-v1
    total_env_steps: 500_000
    counts: total
    num_envs: 32
    batch_size: 64
    buffer_size: 100_000
    warmup_env_steps: 4_800
    env_steps_per_collect: 64
    updates_per_collect: 4
    n_step: 5
    val_episodes: 20
    test_episodes: 50
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 200
epsilon:
  start: 1.0
  end: 0.01
  env_steps: 100_000
  curve: geometric
trainer:
  val_check_interval: 0.05
