"""What callbacks measure on the datamodule, and on the exact solution of its env."""

from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_rl._lightning.metrics import datamodule_of
from lightning_rl._utils import protocols
from lightning_rl.networks.inference import first_weight, infer
from lightning_rl.theory.truth import Solution
from lightning_rl.types import Array, Policy, Transition


class OnlineData(Protocol):
    """What callbacks read of an `OnlineDataModule`, beside its clock."""

    num_actions: int
    replay_buffer: Any
    episode_scores: list[float]

    def solution(self) -> Solution | None: ...

    def realised_returns(self) -> Transition | None: ...

    def film(self, policy: Policy, max_env_steps: int) -> list[Array]: ...


def online_data(trainer: Trainer, user: str) -> OnlineData:
    return protocols.require(datamodule_of(trainer), OnlineData, user, "Use an OnlineDataModule.")


def errors_of(network: nn.Module, solution: Solution) -> dict[str, float]:
    observations = torch.from_numpy(solution.observations).to(first_weight(network).device)
    q = infer(network, observations).cpu().numpy()
    errors = {"q_error": solution.q_error(q), "suboptimal_share": solution.suboptimal_share(q)}
    if solution.weights is not None:
        layers = [weight.detach().cpu().double().numpy() for weight in network.parameters()]
        if (weight_error := solution.weight_error(layers)) is not None:
            errors["weight_error"] = weight_error
    return errors
