# Algorithm 1 of Zhang et al. as it is printed, with a FIFO buffer, where exploration decides.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.StateActionNetwork
      init_args: {width: 1, initial_range: [0.01, 0.1]}
    gamma: 0.9
    target_rule: max
    loss: squared
    act_with: target
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.5, momentum: 0.0}
    dueling: false
    scale_observations: false
    scale_rewards: false
    lr_scheduler: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: lightning_rl/Chain-v0
    env_kwargs: {max_episode_steps: 1_000} # The limit gives episodes to score.
    total_env_steps: 6_000 # 60 outer loops
    counts: total
    buffer_size: 2_000 # N
    batch_size: 32
    env_steps_per_collect: 1
    updates_per_collect: 1
    warmup_env_steps: 0
    n_step: 1
    val_episodes: 1
    num_envs: 1
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    test_episodes: 20
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 100 # M
  reset_optimizer: true
epsilon:
  start: 1.0
  end: 0.01
  outer_loops: 60
  curve: geometric
trainer:
  accelerator: cpu
  callbacks:
    - class_path: lightning_rl.OuterLoopDiagnostics
  val_check_interval: 0.05
