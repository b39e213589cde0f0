act_with: online
augmentation: null
batch_size: 8
counts: total
cql_alpha: 1.0
distribution: null
dueling: false
env: null
estimate_updates: 5
gamma: 0.99
held_out: 0.2
loss: squared
lr_scheduler:
  class_path: lightning_rl.learning.schedules.LinearDecay
  init_args: {}
munchausen: null
network:
  class_path: lightning_rl.networks.encoders.Encoders
  init_args:
    hidden_sizes: !!python/tuple
    - 8
    - 8
noisy_std: null
num_actions: 2
observation_shape: !!python/tuple
- 3
optimizer:
  class_path: torch.optim.adam.Adam
  init_args:
    lr: 0.0005
    weight_decay: 0.0
scale_observations: true
scale_rewards: true
seed: 0
source: machines.csv
table:
  action: null
  categories: []
  decimal: null
  episode: machine
  features: null
  ignore: []
  reward: null
  step: null
  stops_terminate: false
  terminated: null
  truncated: null
target_rule: double
total_updates: 40
