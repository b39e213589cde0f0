# What each part of Rainbow does on CartPole: alone, and all together.
title: The parts of Rainbow on CartPole
config: dqn/cartpole
settings: # Shorter and more short-sighted than dqn/cartpole
  data.total_env_steps: 40_000
  data.num_envs: 4
  data.env_steps_per_collect: 8
  model.gamma: 0.99
variants:
  plain:
  dueling: {model.dueling: true}
  noisy: &noisy {model.noisy_std: 0.1, epsilon.start: 0, epsilon.end: 0}
  priorities: &priorities {data.sampler: lightning_rl.data.PrioritySampler}
  C51: &c51
    model.distribution:
      class_path: lightning_rl.distributions.Categorical
      init_args: {low: 0, high: 100}
  QR-DQN:
    model.distribution:
      class_path: lightning_rl.distributions.Quantiles
      init_args: {kappa: 10} # Returns here reach 100.
  Munchausen: {model.munchausen: {temperature: 0.03}}
  Rainbow: {<<: [*noisy, *priorities, *c51], model.dueling: true}
seeds: 3
measure:
  test_score: test/return
  mean_validation_score: {scalar: val/return, reduce: mean}
