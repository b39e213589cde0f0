# One recipe for any game, such as --data.env ALE/Boxing-v5: sticky actions, a million frames, and
# under half an hour on one core.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.ConvNet
      init_args:
        channels: [32, 32]
        kernel_sizes: [6, 3]
        strides: [3, 2]
        hidden_sizes: [256]
        layer_norm: true
        pixel_scale: 32
        frame_differences: true
    gamma: 0.97
    target_rule: max
    dueling: true
    distribution:
      class_path: lightning_rl.distributions.Categorical
      init_args: {low: -10, high: 10, num_atoms: 41}
    augmentation: {shift: 2, intensity: 0}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3, eps: 1.0e-5}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
      init_args: {end_factor: 0.05}
    scale_observations: false
    scale_rewards: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: ALE/Pong-v5
    atari:
      sticky_action_probability: 0.25
      screen_size: 42
      max_noop_frames: 0
      fire_on_reset: false
      terminal_on_life_loss: true
      serve_after_steps: 100
    total_env_steps: 250_000
    counts: total
    num_envs: 16
    batch_size: 64
    buffer_size: 250_000
    warmup_env_steps: 6_400
    env_steps_per_collect: 32
    updates_per_collect: 4
    n_step: 5
    sampler:
      class_path: lightning_rl.data.PrioritySampler
    eval_epsilon: 0.001
    val_episodes: 10
    test_episodes: 30
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 100
epsilon:
  start: 1.0
  end: 0.01
  budget_share: 0.2
  curve: geometric
trainer:
  val_check_interval: 0.5
