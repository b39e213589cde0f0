seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 11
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
  gradient_clip_val: 10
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
  class_path: lightning_rl.PQN
  init_args:
    network:
      class_path: lightning_rl.networks.Encoders
      init_args:
        hidden_sizes:
        - 8
    gamma: 0.99
    q_lambda: 0.9
    memory_size: 6
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.002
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
    scale_observations: true
    scale_rewards: true
data:
  class_path: lightning_rl.RolloutDataModule
  init_args:
    env: CartPole-v1
    total_env_steps: 192
    num_envs: 4
    rollout_steps: 8
    minibatches: 2
    epochs: 2
    seed: null
    env_kwargs: null
    wrappers: []
    atari: null
    clip_rewards: null
    val_episodes: 2
    test_episodes: 100
    max_eval_episode_steps: 27000
    observations: structured
    action_masks: any
    info_keys: []
    env_workers: 0
    counts: total
    native_vector: false
    eval_epsilon: 0.0
target_update: null
epsilon:
  class_path: lightning_rl.EpsilonDecay
  init_args:
    start: 1.0
    end: 0.05
    env_steps: null
    outer_loops: null
    curve: linear
    budget_share: 0.2
penalty_decay: null
checkpoints:
  every_n_seconds: 600.0
  every_n_updates: null
  monitor: null
  mode: max
threads: 1
initial_weights: null
ckpt_path: null
