# Breakout without sticky actions. A lost life ends the learner's episode. It wants a GPU.
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.ConvNet
    gamma: 0.99
    target_rule: double
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, eps: 1.5e-4}
    loss: huber
    dueling: false
    scale_observations: false
    scale_rewards: false
    lr_scheduler: null
    distribution: null
    augmentation: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: ALE/Breakout-v5
    atari:
      sticky_action_probability: 0.0
      frame_skip: 4
      max_pool: true
      screen_size: 84
      frame_stack: 4
      max_noop_frames: 30
      fire_on_reset: true
      terminal_on_life_loss: true
      full_action_space: false
      max_game_frames: 108_000
    clip_rewards: true
    total_env_steps: 10_000_000
    counts: total
    num_envs: 4
    batch_size: 32
    buffer_size: 1_000_000 # 7.1 GB
    warmup_env_steps: 20_000
    env_steps_per_collect: 4
    updates_per_collect: 1
    n_step: 3
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    val_episodes: 10
    test_episodes: 20
    max_eval_episode_steps: 27_000
    sampler: null
    eval_epsilon: 0.0
target_update:
  every_n_updates: 2_000
epsilon:
  start: 1.0
  end: 0.01
  env_steps: 250_000
trainer:
  val_check_interval: 0.05
