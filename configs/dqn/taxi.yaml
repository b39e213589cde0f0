# Taxi, whose info["action_mask"] rules out the moves into walls and the idle pick-ups.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.MLP
      init_args: {hidden_sizes: [64], layer_norm: false}
    gamma: 0.95
    target_rule: max
    loss: squared
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-2}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
    dueling: false
    scale_observations: false
    scale_rewards: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: Taxi-v4
    total_env_steps: 100_000
    counts: total
    num_envs: 16
    batch_size: 256
    warmup_env_steps: 16_000
    env_steps_per_collect: 96
    updates_per_collect: 4
    n_step: 1
    val_episodes: 50
    test_episodes: 500
    buffer_size: 100_000
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 40
epsilon:
  start: 1.0
  end: 0.2
  env_steps: 60_000
trainer:
  accelerator: cpu
  val_check_interval: 0.05
