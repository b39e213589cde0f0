# What each part of Rainbow does on CartPole: alone, and all together.
title: The parts of Rainbow on CartPole
config: dqn/cartpole
variants:
  plain:
  dueling: {model.dueling: true}
  noisy: &noisy {model.noisy_std: 0.1, epsilon.start: 0, epsilon.end: 0}
  priorities: &priorities {data.sampler: lightning_rl.data.PrioritySampler}
  C51: &c51
    model.distribution:
      class_path: lightning_rl.distributions.Categorical
      init_args: {low: 0, high: 200}
  QR-DQN: {model.distribution: lightning_rl.distributions.Quantiles}
  Munchausen: {model.munchausen: {temperature: 0.03}}
  Rainbow: {<<: [*noisy, *priorities, *c51], model.dueling: true}
seeds: 3
measure:
  test_score: test/return
  mean_validation_score: {scalar: val/return, reduce: mean}
