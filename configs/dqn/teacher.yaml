# Algorithm 1 of Zhang et al. as it is analysed, on an MDP whose Q* its network holds exactly:
# N fresh samples in each outer loop, used as one full batch for M heavy-ball steps.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.StateActionNetwork
      init_args:
        width: 3
        initial_center: [[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 6]] # W*
        initial_distance: 1.0
    gamma: 0.5
    target_rule: max
    loss: squared
    act_with: target
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 10.0, momentum: 0.8}
    dueling: false
    scale_observations: false
    scale_rewards: false
    lr_scheduler: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: lightning_rl/Teacher-v0
    env_kwargs: {gamma: 0.5, max_episode_steps: 200} # The limit gives episodes to score.
    total_env_steps: 80_000 # 20 outer loops
    counts: total
    num_envs: 10
    env_steps_per_collect: 4_000 # N
    buffer_size: null # Only the latest collection,
    batch_size: null # and all of it.
    updates_per_collect: 100 # M
    warmup_env_steps: 0
    n_step: 1
    warmup_hold: 1
    cut_at_exploration: false
    observations: flat
    val_episodes: 10
    test_episodes: 20
    max_eval_episode_steps: 27_000
target_update:
  every_n_updates: 100 # M
  reset_optimizer: true
epsilon:
  start: 0.5
  end: 0.5
trainer:
  accelerator: cpu
  callbacks:
    - class_path: lightning_rl.OuterLoopDiagnostics
  val_check_interval: 0.05
