# Wins Pong on a CPU. Tuned for that alone: for other games, start from dqn/atari.
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.ConvNet
      init_args:
        channels: [16, 32, 32]
        kernel_sizes: [4, 4, 3]
        strides: [2, 2, 1]
        hidden_sizes: [128]
        layer_norm: true
        pixel_offset: 87 # Pong's background
        pixel_scale: 32
        crop_rows: [7, 39] # The court, without the score above it
    gamma: 0.98
    target_rule: max
    dueling: true
    distribution:
      class_path: lightning_rl.distributions.Categorical
      init_args: {low: -2, high: 2, num_atoms: 21} # At this gamma, one point and some of the next
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3, eps: 1.0e-5}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
      init_args: {end_factor: 0.05}
    scale_observations: false
    scale_rewards: false
    augmentation: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: ALE/Pong-v5
    atari:
      sticky_action_probability: 0.0
      frame_skip: 4
      max_pool: true
      screen_size: 42
      frame_stack: 4
      max_noop_frames: 30
      fire_on_reset: true
      terminal_on_life_loss: false
      full_action_space: false
      max_game_frames: 108_000
    clip_rewards: true
    total_env_steps: 200_000
    counts: total
    num_envs: 16
    batch_size: 64
    buffer_size: 100_000
    warmup_env_steps: 6_400
    env_steps_per_collect: 32
    updates_per_collect: 4
    n_step: 10
    sampler:
      class_path: lightning_rl.data.PrioritySampler
    val_episodes: 3
    test_episodes: 10
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    max_eval_episode_steps: 27_000
    eval_epsilon: 0.0
target_update:
  every_n_updates: 100
epsilon:
  start: 1.0
  end: 0.01
  env_steps: 50_000
  curve: geometric
trainer:
  val_check_interval: 0.05
