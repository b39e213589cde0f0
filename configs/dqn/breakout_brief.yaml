# dqn/pong_brief for Breakout, in which a lost life ends the learner's episode.
threads: 1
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
        pixel_scale: 64
    gamma: 0.98
    target_rule: max
    act_with: target
    dueling: true
    distribution:
      class_path: lightning_rl.distributions.Categorical
      init_args: {low: 0, high: 4, num_atoms: 21}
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
    env: ALE/Breakout-v5
    atari: {sticky_action_probability: 0.0, screen_size: 42, terminal_on_life_loss: true}
    total_env_steps: 100_000
    counts: total
    num_envs: 8
    batch_size: 64
    buffer_size: 40_000
    warmup_env_steps: 256
    env_steps_per_collect: 32
    updates_per_collect: 3
    n_step: 10
    val_episodes: 1
    test_episodes: 10
    max_eval_episode_steps: 5_000
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    sampler: null
    eval_epsilon: 0.0
target_update:
  every_n_updates: 93 # 100 outer loops
epsilon:
  start: 1.0
  end: 0.01
  outer_loops: 50
  curve: geometric
trainer:
  val_check_interval: 1.0 # So best.ckpt is the last model.
