"""The datamodule and the callbacks under a LightningModule of your own: Expected SARSA."""

import copy

import lightning as L
import torch
from torch.nn import functional as F

from lightning_rl import EpsilonDecay, OnlineDataModule, TargetUpdate
from lightning_rl.networks import MLP
from lightning_rl.policies import EpsilonGreedy


class ExpectedSarsa(L.LightningModule):
    def __init__(self, observation_shape, num_actions):
        super().__init__()
        # What TargetUpdate needs
        self.network = MLP(observation_shape, num_actions)
        self.target_network = copy.deepcopy(self.network).requires_grad_(False)
        # What OnlineDataModule and EpsilonDecay need
        self.gamma = 0.99
        self.behaviour_policy = EpsilonGreedy(self.network, num_actions)
        self.greedy_policy = EpsilonGreedy(self.network, num_actions)

    def training_step(self, batch):
        next_q = self.target_network(batch.next_observation)
        next_value = torch.lerp(next_q.amax(1), next_q.mean(1), self.behaviour_policy.epsilon)
        q = self.network(batch.observation).gather(1, batch.action[:, None])[:, 0]
        return F.huber_loss(q, batch.reward + batch.discount * next_value)

    def validation_step(self, episodes):
        self.log("val/return", episodes.score.mean(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.network.parameters(), lr=1e-3)


def main():
    L.seed_everything(0)
    data = OnlineDataModule("CartPole-v1", total_env_steps=10_000, updates_per_collect=1)
    trainer = L.Trainer(callbacks=[TargetUpdate(), EpsilonDecay()])
    trainer.fit(ExpectedSarsa(data.observation_shape, data.num_actions), data)
    score = trainer.callback_metrics["val/return"].item()
    print(f"The greedy policy scores {score:.0f}.")
    return score


if __name__ == "__main__":
    main()
