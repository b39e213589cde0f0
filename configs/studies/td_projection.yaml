# Cayci et al. hold that no projection is needed. Does either kind help?
title: Projection-free TD against projections of several radii, on Sphere
config: td/sphere
settings:
  trainer.val_check_interval: 1.0
  trainer.log_every_n_steps: 1_000
variants:
  none:
  ball 1: {model.projection: ball, model.radius: 1}
  ball 3: {model.projection: ball, model.radius: 3}
  ball 6: {model.projection: ball, model.radius: 6}
  per unit 1: {model.projection: per_unit, model.radius: 1}
  per unit 3: {model.projection: per_unit, model.radius: 3}
  per unit 6: {model.projection: per_unit, model.radius: 6}
seeds: 10
measure:
  error: val/error
  drift: train/drift
