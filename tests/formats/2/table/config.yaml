seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning_rl.FeatureSelection
    init_args:
      strength: 0.15
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 23
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 0.25
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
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
  class_path: lightning_rl.DQN
  init_args:
    network:
      class_path: lightning_rl.networks.Encoders
      init_args:
        hidden_sizes:
        - 8
        - 8
    gamma: 0.99
    target_rule: double
    loss: squared
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.0005
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.0
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    lr_scheduler:
      class_path: lightning_rl.learning.schedules.LinearDecay
      init_args:
        end_factor: 0.0
        updates: null
    act_with: online
    dueling: false
    noisy_std: null
    distribution: null
    munchausen: null
    compile_update: false
    scale_observations: true
    scale_rewards: true
    cql_alpha: 1.0
    augmentation: null
data:
  class_path: lightning_rl.OfflineDataModule
  init_args:
    source: machines.csv
    table:
      episode: machine
      action: null
      reward: null
      terminated: null
      truncated: null
      step: null
      features: null
      ignore: []
      categories: []
      decimal: null
      stops_terminate: false
    total_updates: 40
    batch_size: 8
    held_out: 0.2
    estimate_updates: 5
    env: null
    env_kwargs: null
    wrappers: []
    observations: structured
    val_episodes: 20
    test_episodes: 100
    max_eval_episode_steps: 27000
    seed: null
target_update:
  class_path: lightning_rl.TargetUpdate
  init_args:
    every_n_updates: 7
    tau: 1.0
    reset_optimizer: false
    copy_buffers: false
epsilon: null
penalty_decay:
  class_path: lightning_rl.PenaltyDecay
  init_args:
    end_factor: 0.01
checkpoints:
  every_n_seconds: 600.0
  every_n_updates: null
  monitor: null
  mode: max
threads: 1
initial_weights: null
ckpt_path: null
