action_masks: any
atari: null
clip_rewards: false
counts: total
env: CartPole-v1
env_kwargs: {}
epochs: 2
eval_epsilon: 0.0
gamma: 0.99
info_keys: []
lr_scheduler:
  class_path: lightning_rl.learning.schedules.LinearDecay
  init_args: {}
memory_size: 6
minibatches: 2
native_vector: false
network:
  class_path: lightning_rl.networks.encoders.Encoders
  init_args:
    hidden_sizes: !!python/tuple
    - 8
num_actions: 2
num_envs: 4
observation_shape: !!python/tuple
- 4
observations: structured
optimizer:
  class_path: torch.optim.adam.Adam
  init_args:
    lr: 0.002
    weight_decay: 0.0
q_lambda: 0.9
rollout_steps: 8
scale_observations: true
scale_rewards: true
seed: 0
total_env_steps: 192
wrappers: []
