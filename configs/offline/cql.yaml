# Conservative Q-learning from a log, which `fit --data.source FILE` also gives. Every setting is
# that of the classes.
model:
  class_path: lightning_rl.DQN
data:
  class_path: lightning_rl.OfflineDataModule
