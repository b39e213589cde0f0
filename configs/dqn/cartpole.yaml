# Solves CartPole in under a minute on one core.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.MLP
      init_args: {hidden_sizes: [128, 128], layer_norm: true}
    gamma: 0.995
    target_rule: double
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 2.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
    loss: huber
    dueling: false
    scale_observations: false
    scale_rewards: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: CartPole-v1
    total_env_steps: 50_000
    counts: total
    num_envs: 2
    batch_size: 128
    env_steps_per_collect: 6
    updates_per_collect: 1
    warmup_env_steps: 800
    n_step: 5
    buffer_size: 100_000
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    val_episodes: 10
    test_episodes: 20
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 50
epsilon:
  start: 1.0
  end: 0.05
  env_steps: 10_000
trainer:
  accelerator: cpu
  val_check_interval: 0.05
