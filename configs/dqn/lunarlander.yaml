# Lands the LunarLander, in a few minutes on one core. Needs the box2d extra.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.MLP
      init_args: {hidden_sizes: [128, 128], layer_norm: true}
    gamma: 0.995
    target_rule: double
    dueling: true
    loss: squared # A crash costs 100; Huber's loss would make light of it.
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
    scale_observations: false
    scale_rewards: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: LunarLander-v3
    total_env_steps: 300_000
    counts: total
    num_envs: 16
    batch_size: 128
    buffer_size: 150_000
    warmup_env_steps: 4_000
    env_steps_per_collect: 32
    updates_per_collect: 3
    n_step: 10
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
  end: 0.03
  env_steps: 50_000
trainer:
  accelerator: cpu
  val_check_interval: 0.05
