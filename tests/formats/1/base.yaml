model:
  class_path: lightning_rl.NeuralTD
  init_args: {gamma: 0.5}
data:
  class_path: lightning_rl.ProcessDataModule
  init_args: {process: lightning_rl.envs.Ring, total_env_steps: 20}
trainer: {val_check_interval: 1.0}
