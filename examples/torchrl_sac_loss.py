"""Continuous actions: a LightningModule with TorchRL's `SACLoss`, fed by our datamodule."""

import lightning as L
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from lightning_rl import OnlineDataModule


class SAC(L.LightningModule):
    def __init__(self, observations, actions, bound):
        super().__init__()
        hidden = {"num_cells": [64, 64], "activation_class": nn.ReLU}
        network = nn.Sequential(MLP(observations, 2 * actions, **hidden), NormalParamExtractor())
        actor = ProbabilisticActor(
            TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": -bound, "high": bound},
        )
        critic = ValueOperator(
            MLP(observations + actions, 1, **hidden), in_keys=["observation", "action"]
        )
        # What OnlineDataModule needs. It lets a TorchRL actor sample only while it collects.
        self.gamma = 0.95
        self.behaviour_policy = self.greedy_policy = actor

        self.loss = SACLoss(actor, critic, alpha_init=0.2, target_entropy=-actions)
        _ = self.loss.target_entropy  # Made on first use, and a resume must find it made.
        self.loss.make_value_estimator(gamma=self.gamma)
        self.target_update = SoftUpdate(self.loss, tau=0.05)

    def training_step(self, batch):
        losses = self.loss(batch)
        return losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]

    def on_train_batch_end(self, *_):
        self.target_update.step()

    def validation_step(self, episodes):
        self.log("val/return", episodes.score.mean(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.loss.parameters(), lr=3e-3)


def main():
    L.seed_everything(0)
    data = OnlineDataModule(
        "Pendulum-v1", total_env_steps=16_000, updates_per_collect=1, n_step=3, as_tensordict=True
    )
    trainer = L.Trainer()
    trainer.fit(SAC(observations=3, actions=1, bound=2.0), data)
    score = trainer.callback_metrics["val/return"].item()
    print(f"The deterministic policy scores {score:.0f}.")
    return score


if __name__ == "__main__":
    main()
