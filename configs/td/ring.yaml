# Sixteen states on a circle, whose value function meets the assumptions of Cayci et al.
threads: 1
model:
  class_path: lightning_rl.NeuralTD
  init_args:
    width: 256
    gamma: 0.5
    step_size: 0.5
    sequential: true # Each batch is a run of single-sample updates: Algorithm 1 exactly.
    features: null
data:
  class_path: lightning_rl.ProcessDataModule
  init_args:
    process:
      class_path: lightning_rl.envs.Ring
    total_env_steps: 16_000
    counts: total
    batch_size: 200
    sampling: iid
trainer:
  accelerator: cpu
  log_every_n_steps: 1
  val_check_interval: 0.05
