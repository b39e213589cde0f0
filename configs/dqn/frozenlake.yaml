# Slippery FrozenLake, with the distance to the exact Q* logged in each outer loop.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.MLP
      init_args: {hidden_sizes: [64], layer_norm: false}
    gamma: 0.99
    target_rule: max
    loss: squared
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 3.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
    dueling: false
    scale_observations: false
    scale_rewards: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: FrozenLake-v1
    total_env_steps: 200_000
    counts: total
    num_envs: 16
    buffer_size: 200_000
    batch_size: 512
    env_steps_per_collect: 160
    updates_per_collect: 4
    warmup_env_steps: 8_000
    n_step: 1 # Longer returns would value the exploring policy, not the greedy one.
    val_episodes: 100
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    test_episodes: 20
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 20
epsilon:
  start: 1.0
  end: 0.2
  env_steps: 40_000
checkpoints:
  # Scores of 0 or 1 are too noisy to rank policies this close.
  monitor: outer_loop/q_error
  mode: min
trainer:
  accelerator: cpu
  callbacks:
    - class_path: lightning_rl.OuterLoopDiagnostics
  val_check_interval: 0.05
