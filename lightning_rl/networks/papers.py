"""The networks that the two papers analyse, and the features that neural TD assumes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError, require_between, require_count
from lightning_rl.networks.scales import without_outliers
from lightning_rl.spaces import Spaces

CONSTANT = 0.5
"""The last coordinate of every feature vector. It stands in for the network's biases."""
RADIUS = math.sqrt(1 - CONSTANT**2)
"""What that leaves of the unit ball for the other coordinates."""

_FLAG_SCALE = 0.1


class StateActionNetwork(nn.Module):
    """Eq. 4 of Zhang et al.: the mean of the last of L bias-free ReLU layers, on x(s, a).

    An observation shaped `(actions, d)` is taken as those features. A vector is put in the block of
    its action, so a one-hot state gives a one-hot x(s, a). Q is never negative, so the network
    suits only problems with Q* ≥ 0.

    Args:
        observation_shape: `(actions, d)`, or the length of a vector.
        num_actions: The number of actions.
        width: K, the units in each layer.
        depth: L, the number of layers.
        initial_range: The weights start uniform between these two.
        initial_center: If given, the first layer starts near these weights instead, a row a unit.
        initial_distance: How far from `initial_center` it starts, in a random direction.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        num_actions: int,
        *,
        width: int = 1,
        depth: int = 1,
        initial_range: tuple[float, float] = (0.01, 0.1),
        initial_center: Sequence[Sequence[float]] | None = None,
        initial_distance: float = 0.0,
    ) -> None:
        super().__init__()
        width, depth = require_count("width", width), require_count("depth", depth)
        *rows, size = observation_shape
        if rows not in ([], [num_actions]):
            raise ConfigurationError(
                f"StateActionNetwork takes a vector or one row of features for each of the "
                f"{num_actions} actions, but the observation shape is {tuple(observation_shape)}."
            )
        inputs = size if rows else size * num_actions
        sizes = [inputs] + [width] * (depth - 1)
        weights = [torch.empty(width, size).uniform_(*initial_range) for size in sizes]
        if initial_center is not None:
            center = torch.tensor(initial_center, dtype=torch.float32)
            if center.shape != (width, inputs):
                raise ConfigurationError(
                    f"initial_center needs {width} rows of {inputs}, but is {tuple(center.shape)}."
                )
            direction = torch.randn_like(center)
            distance = require_between("initial_distance", initial_distance, 0)
            weights[0] = center + distance * direction / direction.norm()
        self.weights = nn.ParameterList(weights)

    def forward(self, observations: Tensor) -> Tensor:
        first, *deeper = self.weights
        if observations.ndim == 2:
            blocks = first.unflatten(1, (-1, observations.shape[1]))
            hidden = torch.einsum("bd,kad->bak", observations, blocks).relu()
        else:
            hidden = (observations @ first.T).relu()
        for weight in deeper:
            hidden = (hidden @ weight.T).relu()
        return hidden.mean(dim=-1)


class TwoLayerReLU(nn.Module):
    """Q(x) = Σ aᵢ·relu(Wᵢ·x) / √m, with the signs a fixed (Cayci et al., eq. 3).

    The second half of the units mirrors the first with opposite signs, so Q starts at 0 everywhere.

    Args:
        observation_shape: The shape of one feature vector.
        width: The number of units m, which must be even.
    """

    def __init__(self, observation_shape: Sequence[int], *, width: int = 256) -> None:
        super().__init__()
        width, inputs = require_count("width", width, minimum=2), math.prod(observation_shape)
        if width % 2:
            raise ConfigurationError(
                f"width must be even, as the units start in mirrored pairs, but is {width}. "
                f"Use {width + 1}."
            )
        signs = torch.randint(2, (width // 2,)) * 2.0 - 1
        self.weight = nn.Parameter(torch.randn(width // 2, inputs).repeat(2, 1))
        self.signs = nn.Buffer(torch.cat([signs, -signs]))

    def forward(self, features: Tensor) -> Tensor:
        # Unlike `relu`, `clamp` has slope 1 at 0, as the paper's indicator does.
        units = (features.flatten(1) @ self.weight.T).clamp(min=0)
        return (units * self.signs).sum(dim=-1) / math.sqrt(len(self.signs))


class UnitBall(nn.Module):
    """x = (√3/2 · z/√(1 + ‖z‖²), ½) with z = (observation − center) / scale.

    It is one-to-one and has ‖x‖ ≤ 1 for any observation. What is not given comes from the bounds of
    the env's space, and is 0 and 1 where there are none. Learning is quickest when ‖z‖ is near 1.

    Args:
        observation_shape: The shape of one encoded observation.
        center: A typical observation: one number, or one for each coordinate.
        scale: A typical distance from it, in the observation's units.
        from_data: Whether `NeuralTD`'s first batch sets both, for each coordinate that varies.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        *,
        center: float | Sequence[float] | None = None,
        scale: float | Sequence[float] | None = None,
        from_data: bool = False,
    ) -> None:
        super().__init__()
        self.from_data = from_data
        size = math.prod(observation_shape)
        self._is_given = {"center": center is not None, "scale": scale is not None}
        self.center = nn.Buffer(_per_coordinate("center", 0.0 if center is None else center, size))
        self.scale = nn.Buffer(_per_coordinate("scale", 1.0 if scale is None else scale, size))
        if not (self.scale > 0).all():
            raise ConfigurationError(f"scale must be positive, but is {scale}.")

    def adapt(self, spaces: Spaces) -> None:
        """Take what was not given from the bounds of the observation space."""
        low, high = map(torch.from_numpy, spaces.observation_bounds())
        # Some envs write the largest float for "unbounded".
        is_bounded = (high > low) & (high - low < 1e30)
        found = {"center": ((high + low) / 2, 0.0), "scale": ((high - low) / 2, 1.0)}
        for name, (from_bounds, otherwise) in found.items():
            if not self._is_given[name]:
                getattr(self, name).copy_(from_bounds.where(is_bounded, otherwise))

    def fit_to(self, observations: Tensor) -> None:
        """Put these observations at a typical ‖z‖ of about 1. A one-hot code is set far apart."""
        rows, old = observations.flatten(1).to("cpu", self.center.dtype), self.center.cpu()
        is_flag = ((rows == 0) | (rows == 1)).all(0) & (old == 0) & (self.scale.cpu() == 1)
        usual = [without_outliers(column) for column in rows.T]
        center = torch.stack([each.mean() for each in usual])
        spread = torch.stack([each.std(correction=0) for each in usual])
        varies = (spread > 0) & ~is_flag
        self.center.copy_(center.where(varies, old))
        self.scale.copy_((spread * varies.sum().sqrt()).where(varies, self.scale.cpu()))
        if is_flag.all():
            self.scale.mul_(_FLAG_SCALE)

    def forward(self, observations: Tensor) -> Tensor:
        z = (observations.flatten(1) - self.center) / self.scale
        # Divided by the largest entry first, so that no square overflows.
        largest = z.abs().amax(dim=1, keepdim=True).clamp(min=1)
        z = z / largest
        inside = z / (largest**-2 + z.square().sum(dim=1, keepdim=True)).sqrt()
        return nn.functional.pad(RADIUS * inside, (0, 1), value=CONSTANT)


def _per_coordinate(name: str, value: float | Sequence[float], size: int) -> Tensor:
    values = torch.as_tensor(value, dtype=torch.float32).flatten()
    if len(values) not in (1, size) or not values.isfinite().all():
        raise ConfigurationError(f"{name} must be one finite number or {size}, but is {value}.")
    return values.expand(size).clone()
