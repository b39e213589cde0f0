"""Measuring a network against the exact solution of the datamodule's env."""

from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_rl.networks.inference import Inference
from lightning_rl.theory.truth import Solution


def solution_of(trainer: Trainer) -> Solution | None:
    data: Any = getattr(trainer, "datamodule", None)
    return data.solution() if hasattr(data, "solution") else None


def errors_of(network: nn.Module, solution: Solution) -> dict[str, float]:
    q = Inference(network).from_numpy(solution.observations)
    errors = {"q_error": solution.q_error(q), "suboptimal_share": solution.suboptimal_share(q)}
    if solution.weights is not None:
        layers = [weight.detach().cpu().double().numpy() for weight in network.parameters()]
        if (weight_error := solution.weight_error(layers)) is not None:
            errors["weight_error"] = weight_error
    return errors
