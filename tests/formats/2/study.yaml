config: base.yaml
grid:
  model.gamma: [0.9, 0.99]
seeds: 2
measure:
  score: val/return
