# The default agent, which `fit --data.env ID` also gives. Every setting is that of the classes.
model:
  class_path: lightning_rl.DQN
data:
  class_path: lightning_rl.OnlineDataModule
