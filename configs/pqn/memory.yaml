# One recipe for any partly observed env. Give it --data.env and --data.total_env_steps.
threads: 1
model:
  class_path: lightning_rl.PQN
  init_args:
    network:
      class_path: lightning_rl.networks.Encoders
      init_args: {hidden_sizes: [64]}
    memory_size: 64
    gamma: 0.99
    q_lambda: 0.9
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 2.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.RolloutDataModule
  init_args:
    total_env_steps: 300_000
    num_envs: 32
    rollout_steps: 32
    minibatches: 4
    epochs: 4
    val_episodes: 20
    test_episodes: 100
epsilon:
  start: 1.0
  end: 0.05
  budget_share: 0.2
trainer:
  gradient_clip_val: 10
  accelerator: cpu
  val_check_interval: 0.1
