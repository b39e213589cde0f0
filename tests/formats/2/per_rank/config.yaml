seed_everything: 0
trainer:
  accelerator: cpu
  strategy: ddp
  devices: '2'
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 7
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
      class_path: lightning_rl.networks.MLP
      init_args:
        hidden_sizes:
        - 8
        layer_norm: true
    gamma: 0.99
    target_rule: double
    loss: huber
    optimizer: null
    lr_scheduler: null
    act_with: online
    dueling: false
    noisy_std: null
    distribution: null
    munchausen: null
    compile_update: false
    scale_observations: false
    scale_rewards: false
    cql_alpha: 0.0
    augmentation: null
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: CartPole-v1
    total_env_steps: 400
    num_envs: 1
    batch_size: 8
    buffer_size: 100000
    warmup_env_steps: 40
    env_steps_per_collect: 8
    updates_per_collect: 1
    n_step: 3
    seed: null
    policy: null
    policy_epsilon: 0.0
    env_kwargs: null
    wrappers: []
    atari: null
    clip_rewards: null
    collector: null
    sampler: null
    transform: null
    as_tensordict: false
    replay_buffer: null
    buffer_dir: null
    buffer_on_device: false
    val_episodes: 2
    test_episodes: 20
    max_eval_episode_steps: 27000
    probe_states: 50
    rollouts_per_probe: 10
    cut_at_exploration: false
    observations: flat
    action_masks: info
    info_keys: []
    env_workers: 0
    single_instance: false
    counts: per_rank
    warmup_hold: 1
    native_vector: false
    eval_epsilon: 0.0
target_update:
  class_path: lightning_rl.TargetUpdate
  init_args:
    every_n_updates: 3
    tau: 1.0
    reset_optimizer: false
    copy_buffers: false
epsilon:
  class_path: lightning_rl.EpsilonDecay
  init_args:
    start: 1.0
    end: 0.05
    env_steps: 300
    outer_loops: null
    curve: linear
    budget_share: null
penalty_decay: null
checkpoints:
  every_n_seconds: 600.0
  every_n_updates: null
  monitor: null
  mode: max
threads: null
initial_weights: null
ckpt_path: null
