# Solves CartPole in seconds on one core.
threads: 1
model:
  class_path: lightning_rl.PQN
  init_args:
    network:
      class_path: lightning_rl.networks.Encoders
      init_args: {hidden_sizes: [128, 128]}
    gamma: 0.99
    q_lambda: 0.95
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 2.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.RolloutDataModule
  init_args:
    env: CartPole-v1
    total_env_steps: 100_000
    num_envs: 32
    rollout_steps: 32
    minibatches: 4
    epochs: 2
epsilon:
  start: 1.0
  end: 0.05
  budget_share: 0.2
trainer:
  gradient_clip_val: 10
  accelerator: cpu
  val_check_interval: 0.125
