# The values of FrozenLake's optimal policy, judged against the exact solution of its table.
threads: 1
model:
  class_path: lightning_rl.NeuralTD
  init_args:
    width: 256
    gamma: 0.99
    step_size: 3.0
    features:
      class_path: lightning_rl.networks.UnitBall
      init_args: {scale: 0.1} # Sets the one-hot states far apart.
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: FrozenLake-v1
    policy: optimal
    total_env_steps: 160_000
    counts: total
    num_envs: 32
    batch_size: 128
    buffer_size: 160_000
    warmup_env_steps: 48_000
    env_steps_per_collect: 640
    updates_per_collect: 10
    n_step: 8
    val_episodes: 10
    test_episodes: 20
    max_eval_episode_steps: 27_000
trainer:
  accelerator: cpu
  val_check_interval: 0.05
