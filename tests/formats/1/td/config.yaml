seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_rl.NeuralTD
  init_args:
    width: 4
    gamma: 0.5
    step_size: 0.5
    sequential: true
    features: null
    network: null
    projection: null
    radius: null
data:
  class_path: lightning_rl.ProcessDataModule
  init_args:
    process:
      class_path: lightning_rl.envs.Ring
    total_env_steps: 400
    batch_size: 200
    sampling: iid
    seed: null
target_update: null
epsilon: null
checkpoints:
  every_n_seconds: 600.0
  every_n_updates: null
  monitor: null
  mode: max
threads: 1
initial_weights: null
ckpt_path: null
