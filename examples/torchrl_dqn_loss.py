"""A LightningModule of your own with TorchRL's `DQNLoss`, fed by our datamodule."""

import lightning as L
import torch
from torchrl.data import Categorical
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from lightning_rl import EpsilonDecay, OnlineDataModule
from lightning_rl.networks import MLP
from lightning_rl.policies import EpsilonGreedy


class TorchRLDQN(L.LightningModule):
    def __init__(self, observation_shape, num_actions):
        super().__init__()
        network = MLP(observation_shape, num_actions)
        # What OnlineDataModule and EpsilonDecay need
        self.gamma = 0.99
        self.behaviour_policy = EpsilonGreedy(network, num_actions)
        self.greedy_policy = EpsilonGreedy(network, num_actions)

        actor = QValueActor(network, in_keys=["observation"], spec=Categorical(num_actions))
        self.loss = DQNLoss(actor, double_dqn=True, loss_function="smooth_l1")
        self.loss.make_value_estimator(gamma=self.gamma)
        self.target_update = SoftUpdate(self.loss, tau=0.04)

    def training_step(self, batch):
        return self.loss(batch)["loss"]

    def on_train_batch_end(self, *_):
        self.target_update.step()

    def validation_step(self, episodes):
        self.log("val/return", episodes.score.mean(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.loss.parameters(), lr=1e-3)


def main():
    L.seed_everything(0)
    data = OnlineDataModule(
        "CartPole-v1", total_env_steps=10_000, updates_per_collect=1, as_tensordict=True
    )
    trainer = L.Trainer(callbacks=[EpsilonDecay()])
    trainer.fit(TorchRLDQN(data.observation_shape, data.num_actions), data)
    score = trainer.callback_metrics["val/return"].item()
    print(f"The greedy policy scores {score:.0f}.")
    return score


if __name__ == "__main__":
    main()
