# Every part of Rainbow at once, on CartPole. The noisy layers explore, so there is no ε.
threads: 1
model:
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.MLP
      init_args: {hidden_sizes: [128, 128], layer_norm: true}
    gamma: 0.995
    target_rule: double
    dueling: true
    noisy_std: 0.1
    distribution:
      class_path: lightning_rl.distributions.Categorical
      init_args: {low: 0, high: 200, num_atoms: 51} # 1 / (1 - gamma) is the most there is.
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 2.0e-3}
    lr_scheduler:
      class_path: lightning_rl.schedules.LinearDecay
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: CartPole-v1
    total_env_steps: 50_000
    counts: total
    num_envs: 2
    batch_size: 128
    env_steps_per_collect: 6
    updates_per_collect: 1
    warmup_env_steps: 800
    n_step: 5
    sampler:
      class_path: lightning_rl.data.PrioritySampler
target_update:
  every_n_updates: 50
trainer:
  accelerator: cpu
