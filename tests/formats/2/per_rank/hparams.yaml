act_with: online
action_masks: info
as_tensordict: false
atari: null
augmentation: null
batch_size: 8
buffer_size: 100000
clip_rewards: false
counts: per_rank
cql_alpha: 0.0
cut_at_exploration: false
distribution: null
dueling: false
env: CartPole-v1
env_kwargs: {}
env_steps_per_collect: 8
eval_epsilon: 0.0
gamma: 0.99
info_keys: []
loss: huber
lr_scheduler:
  class_path: lightning_rl.learning.schedules.LinearDecay
  init_args: {}
munchausen: null
n_step: 3
native_vector: false
network:
  class_path: lightning_rl.networks.mlp.MLP
  init_args:
    hidden_sizes: !!python/tuple
    - 8
noisy_std: null
num_actions: 2
num_envs: 1
observation_shape: !!python/tuple
- 4
observations: flat
optimizer:
  class_path: torch.optim.adam.Adam
  init_args:
    lr: 0.002
policy: null
policy_epsilon: 0.0
replay_buffer: null
sampler: null
scale_observations: false
scale_rewards: false
seed: 0
single_instance: false
target_rule: double
total_env_steps: 400
transform: null
updates_per_collect: 1
warmup_env_steps: 40
warmup_hold: 1
wrappers: []
