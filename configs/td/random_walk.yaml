# The five-state random walk. Its values are 1/6 to 5/6.
threads: 1
model:
  class_path: lightning_rl.NeuralTD
  init_args:
    width: 256
    gamma: 1.0
    step_size: 0.05
    sequential: true # Each batch is a run of single-sample updates: Algorithm 1 exactly.
    features: null
data:
  class_path: lightning_rl.ProcessDataModule
  init_args:
    process:
      class_path: lightning_rl.envs.RandomWalk
    total_env_steps: 200_000
    counts: total
    batch_size: 1_000
    sampling: markov
trainer:
  accelerator: cpu
  log_every_n_steps: 1
  val_check_interval: 0.05
