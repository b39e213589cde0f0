# Conservative Q-learning from a log, with a single network. `fit --data.source FILE` without this
# file cross-fits, which suits a table better.
model:
  class_path: lightning_rl.DQN
  init_args:
    cql_alpha: 1.0
data:
  class_path: lightning_rl.OfflineDataModule
