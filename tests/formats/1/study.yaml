config: base.yaml
grid:
  model.width: [2, 4]
seeds: 1
measure:
  error: val/error
