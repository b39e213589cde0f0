act_with: online
action_masks: any
as_tensordict: false
atari: null
augmentation: null
batch_size: 8
buffer_size: 200
clip_rewards: false
counts: total
cql_alpha: 0.0
cut_at_exploration: true
distribution: null
dueling: true
env: shelves.Shelves
env_kwargs: {}
env_steps_per_collect: 8
eval_epsilon: 0.0
gamma: 0.99
info_keys: []
loss: squared
lr_scheduler:
  class_path: lightning_rl.learning.schedules.LinearDecay
  init_args: {}
munchausen: null
n_step: 8
native_vector: false
network:
  class_path: lightning_rl.networks.encoders.Encoders
  init_args:
    hidden_sizes: !!python/tuple
    - 8
    - 8
noisy_std: null
num_actions: 3
num_envs: 8
observation_shape:
  action_mask: !!python/tuple
  - 3
  load: !!python/tuple
  - 2
  shelf: !!python/tuple
  - 5
  view: !!python/tuple
  - 3
  - 5
  - 5
observations: structured
optimizer:
  class_path: torch.optim.adam.Adam
  init_args:
    weight_decay: 0.0
policy: null
policy_epsilon: 0.0
replay_buffer: null
sampler: null
scale_observations: true
scale_rewards: true
seed: 0
single_instance: false
target_rule: double
total_env_steps: 200
transform: null
updates_per_collect: 2
warmup_env_steps: 40
warmup_hold: 32
wrappers: []
