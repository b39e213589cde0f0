"""Rules that act on the weights themselves: averaging and projecting."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor


@torch.no_grad()
def move_towards(followers: Iterable[Tensor], leaders: Iterable[Tensor], weight: float) -> None:
    """Move each follower a share `weight` of the way to its leader, in place.

    Weight 1 is a hard copy, τ a Polyak update, and 1/(t + 2) a running mean of iterates.
    """
    for follower, leader in zip(followers, leaders, strict=True):
        if weight == 1 or not follower.is_floating_point():
            follower.copy_(leader)
        else:
            follower.lerp_(leader, weight)


def project_onto_ball(displacement: Tensor, radius: float) -> Tensor:
    """Cai et al.'s projection: W − W(0) is shrunk as a whole to Frobenius norm `radius`."""
    return displacement * (radius / displacement.norm()).clamp(max=1)


def project_each_unit(displacement: Tensor, radius: float) -> Tensor:
    """The max-norm projection: each of the m rows of W − W(0) is shrunk to norm `radius` / √m."""
    reach = radius / math.sqrt(len(displacement))
    return displacement * (reach / displacement.norm(dim=1, keepdim=True)).clamp(max=1)


def drift(displacement: Tensor) -> Tensor:
    """√m times the longest row of W − W(0): what Theorem 4 of Cayci et al. bounds by λ."""
    longest: Tensor = displacement.norm(dim=1).max()
    return math.sqrt(len(displacement)) * longest
