# Beyond The Rainbow (Clark et al. 2025): 200 million frames, for one GPU or many. It has NOT been
# run in full. Unlike the authors', the value and the advantages share their hidden layer.
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.Impala
      init_args: {channels: [32, 64, 64], spectral_norm: true, pooled_size: 6, hidden_sizes: null}
    gamma: 0.997
    target_rule: max
    dueling: true
    noisy_std: 0.5
    munchausen: {}
    distribution:
      class_path: lightning_rl.distributions.ImplicitQuantiles
      # The features are 64 maps of 6×6, and the units are those of the authors' two streams.
      init_args: {num_fractions: 8, feature_size: 2304, hidden_size: 1024}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, eps: 1.953125e-5} # 0.005 over the batch size
    scale_observations: false
    scale_rewards: false
    lr_scheduler: null
    augmentation: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: ALE/Pong-v5
    atari: {sticky_action_probability: 0.25, fire_on_reset: false}
    total_env_steps: 50_000_000
    counts: total
    num_envs: 64
    batch_size: 256
    buffer_size: 1_048_576 # 7.5 GB
    warmup_env_steps: 200_000
    env_steps_per_collect: 64
    updates_per_collect: 1
    n_step: 3
    sampler:
      class_path: lightning_rl.data.PrioritySampler
      init_args: {alpha: 0.2}
    eval_epsilon: 0.001
    test_episodes: 100
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    val_episodes: 10
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 500
epsilon:
  start: 1.0
  end: 0.01
  env_steps: 2_000_000
trainer:
  gradient_clip_val: 10
  val_check_interval: 0.05
