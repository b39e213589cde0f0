"""What is a trained policy worth from each state? Neural TD answers, here for a DQN."""

import lightning as L

from lightning_rl import DQN, NeuralTD, OnlineDataModule


def main():
    L.seed_everything(0)
    data = OnlineDataModule("CartPole-v1", total_env_steps=3_000)
    dqn = DQN(data.observation_shape, data.num_actions)
    L.Trainer().fit(dqn, data)

    # The policy is made clumsy, so that it fails and states differ in value.
    data = OnlineDataModule("CartPole-v1", policy=dqn, policy_epsilon=0.8, total_env_steps=16_000)
    critic = NeuralTD(data.observation_shape, gamma=0.95)
    L.Trainer().fit(critic, data)

    upright, falling = critic.value([0, 0, 0, 0]), critic.value([0, -0.5, 0.18, 1.5])
    print(f"Upright is worth {upright:.1f}, and falling {falling:.1f}.")
    return upright, falling


if __name__ == "__main__":
    main()
