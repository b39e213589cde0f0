# The counts of Gallici et al., for a GPU and many cores. Name another game with --data.env.
model:
  class_path: lightning_rl.PQN
  init_args:
    network:
      class_path: lightning_rl.networks.ConvNet
      init_args: {layer_norm: true}
    gamma: 0.99
    q_lambda: 0.65
    scale_observations: false
    scale_rewards: false
    optimizer:
      class_path: torch.optim.RAdam
      init_args: {lr: 2.5e-4}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.RolloutDataModule
  init_args:
    env: ALE/Pong-v5
    atari: {max_noop_frames: 0, fire_on_reset: false} # Sticky actions, as in dqn/atari
    total_env_steps: 50_000_000
    num_envs: 128
    rollout_steps: 32
    minibatches: 32
    epochs: 2
epsilon:
  start: 1.0
  end: 0.001
  budget_share: 0.1
trainer:
  gradient_clip_val: 10
  val_check_interval: 0.02
