"""What is a trained policy worth from each state? Neural TD answers, here for a DQN."""

from functools import partial

import lightning as L

from lightning_rl import DQN, EpsilonDecay, NeuralTD, OnlineDataModule, TargetUpdate
from lightning_rl.networks import UnitBall


def main():
    L.seed_everything(0)
    data = OnlineDataModule("CartPole-v1", total_env_steps=6_000, n_step=5)
    dqn = DQN(data.observation_shape, data.num_actions)
    L.Trainer(callbacks=[TargetUpdate(50), EpsilonDecay(env_steps=3_000)]).fit(dqn, data)

    # The policy is made clumsy, so that it fails and states differ in value.
    data = OnlineDataModule(
        "CartPole-v1",
        policy=dqn,
        policy_epsilon=0.8,
        total_env_steps=16_000,
        num_envs=16,
        env_steps_per_collect=16,
        n_step=8,
    )
    features = partial(UnitBall, scale=[3.0, 3.0, 0.2, 2.0])
    critic = NeuralTD(data.observation_shape, gamma=0.95, step_size=8.0, features=features)
    L.Trainer().fit(critic, data)

    upright, falling = critic.value([0, 0, 0, 0]), critic.value([0, -0.5, 0.18, 1.5])
    print(f"Upright is worth {upright:.1f}, and falling {falling:.1f}.")
    return upright, falling


if __name__ == "__main__":
    main()
