"""A network and a target rule of your own."""

import lightning as L
import torch
from torch import nn

from lightning_rl import DQN, OnlineDataModule


def tanh_network(observation_shape, num_outputs):
    """A factory that can be imported is saved by name, so its checkpoint loads by itself."""
    return nn.Sequential(
        nn.Linear(*observation_shape, 128),
        nn.LayerNorm(128),
        nn.Tanh(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, num_outputs),
    )


def cautious_target(batch, discount, online, frozen):
    """Value each next action by the lower of the two networks' estimates."""
    q = torch.minimum(online(batch.next_observation), frozen(batch.next_observation))
    return batch.reward + discount * q.amax(dim=1)


def main():
    L.seed_everything(0)
    data = OnlineDataModule("CartPole-v1", total_env_steps=4_000)
    model = DQN(
        data.observation_shape, data.num_actions, network=tanh_network, target_rule=cautious_target
    )
    trainer = L.Trainer()
    trainer.fit(model, data)
    best = DQN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return trainer.test(best, data)[0]["test/return"]


if __name__ == "__main__":
    main()
