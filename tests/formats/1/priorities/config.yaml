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
        - 4
        layer_norm: false
    gamma: 0.99
    target_rule: lightning_rl.functional.reversed_double_target
    loss: huber
    optimizer: null
    lr_scheduler: null
    act_with: online
    dueling: false
    noisy_std: null
    distribution: null
    munchausen: null
    compile_update: false
data:
  class_path: lightning_rl.OnlineDataModule
  init_args:
    env: lightning_rl.envs.solvable.Chain
    total_env_steps: 96
    num_envs: 2
    batch_size: 4
    buffer_size: 32
    warmup_env_steps: 40
    env_steps_per_collect: 8
    updates_per_collect: 1
    n_step: 2
    seed: null
    policy: null
    policy_epsilon: 0.0
    env_kwargs: null
    wrappers: []
    atari: null
    clip_rewards: null
    collector: null
    sampler: null
    replay_buffer:
      class_path: torchrl.data.ReplayBuffer
      init_args:
        storage:
          class_path: torchrl.data.LazyTensorStorage
          init_args:
            max_size: 32
            device: cpu
            ndim: 1
            compilable: false
            consolidated: false
            shared_init: false
            cleanup_memmap: true
        sampler:
          class_path: lightning_rl.data.PrioritySampler
          init_args:
            alpha: 0.5
            beta_start: 0.4
            beta_end: 1.0
            offset: 1.0e-06
        sample_unit: null
        writer: null
        collate_fn: null
        pin_memory: false
        prefetch: null
        transform: null
        transform_factory: null
        batch_size: null
        dim_extend: null
        checkpointer: null
        generator: null
        consume_after_n_samples: null
        shared: false
        compilable: null
        delayed_init: null
        service_backend: direct
        service_backend_options: null
        transport: auto
        transport_options: null
    buffer_dir: null
    buffer_on_device: false
    val_episodes: 1
    test_episodes: 20
    max_eval_episode_steps: 5
    probe_states: 50
    rollouts_per_probe: 10
target_update:
  class_path: lightning_rl.TargetUpdate
  init_args:
    every_n_updates: 3
    tau: 1.0
    reset_optimizer: false
epsilon:
  class_path: lightning_rl.EpsilonDecay
  init_args:
    start: 1.0
    end: 0.5
    env_steps: 100
    outer_loops: null
    curve: linear
checkpoints:
  every_n_seconds: 600.0
  every_n_updates: null
  monitor: null
  mode: max
threads: 1
initial_weights: null
ckpt_path: null
