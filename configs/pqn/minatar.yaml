# MinAtar's Breakout; another game is --data.env MinAtar/Asterix-v1. Needs the minatar extra.
threads: 1
model:
  class_path: lightning_rl.PQN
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
    q_lambda: 0.65
    scale_observations: false
    scale_rewards: false
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.RolloutDataModule
  init_args:
    env: MinAtar/Breakout-v1
    total_env_steps: 2_000_000
    num_envs: 64
    rollout_steps: 32
    minibatches: 16
    epochs: 2
    val_episodes: 20
    test_episodes: 50
epsilon:
  start: 1.0
  end: 0.05
  budget_share: 0.2
trainer:
  gradient_clip_val: 10
  val_check_interval: 0.1
