# The protocol of Zhang et al. on Pong. "Open" marks what the paper does not state.
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.ConvNet # Three convolutions; their sizes are open.
    gamma: 0.99 # Open
    target_rule: reversed_double # As Section 5 prints it; van Hasselt's rule is `double`.
    loss: squared
    act_with: target
    optimizer: # Open
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4}
    dueling: false
    scale_observations: false
    scale_rewards: false
    lr_scheduler: null
    distribution: null
    augmentation: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: ALE/Pong-v5
    atari:
      screen_size: 84
      frame_stack: 4
      # The rest is open.
      sticky_action_probability: 0.0
      frame_skip: 4
      max_pool: true
      max_noop_frames: 30
      fire_on_reset: true
      terminal_on_life_loss: false
      full_action_space: false
      max_game_frames: 108_000
    clip_rewards: true # Open
    total_env_steps: 400_000 # What the paper gives for 200 episodes of Pong
    counts: total
    buffer_size: 2_000 # Figure 1 varies it from 400 to 2,500.
    batch_size: 32 # Open
    env_steps_per_collect: 1 # Open
    updates_per_collect: 1
    warmup_env_steps: 32 # Open
    n_step: 1
    val_episodes: 2
    num_envs: 1
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    test_episodes: 20
    max_eval_episode_steps: 27_000
    sampler: null
    eval_epsilon: 0.0
target_update:
  every_n_updates: 1_000 # M is open.
epsilon:
  start: 1.0
  end: 0.01
  outer_loops: 100 # Open
  curve: geometric
trainer:
  callbacks:
    - class_path: lightning_rl.OuterLoopDiagnostics
    - class_path: lightning_rl.EpisodeLimit
      init_args:
        max_episodes: 200
        window_episodes: 20
        patience_episodes: 50 # Open
  val_check_interval: 0.05
