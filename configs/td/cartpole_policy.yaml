# The values of a trained CartPole policy that acts at random often enough to fail.
# Train one with dqn/cartpole, then pass --data.policy runs/cartpole-0/best.ckpt.
threads: 1
model:
  class_path: lightning_rl.NeuralTD
  init_args:
    width: 256
    gamma: 0.99
    step_size: 8.0
    features:
      class_path: lightning_rl.networks.UnitBall
      init_args: {scale: [3.0, 3.0, 0.3, 3.0]} # Position, speed, angle, angular speed
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: CartPole-v1
    policy: runs/cartpole-0/best.ckpt
    policy_epsilon: 0.8
    total_env_steps: 200_000
    counts: total
    num_envs: 32
    batch_size: 128
    buffer_size: 200_000
    warmup_env_steps: 40_000
    env_steps_per_collect: 320
    updates_per_collect: 10
    n_step: 16
    val_episodes: 50
    test_episodes: 100
    probe_states: 60
    rollouts_per_probe: 30
    max_eval_episode_steps: 27_000
trainer:
  accelerator: cpu
  val_check_interval: 0.05
