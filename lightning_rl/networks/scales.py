"""The units in which a network sees observations and rewards. No outlier moves them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_LARGEST_TABLE = 1024
_KNEE = 4.0
MOST_KNEES = 1e12
# In multiples of a typical distance. Rare rewards matter more than rare observations.
_FENCE, _FENCE_OF_REWARDS = 10, 30
_RARE, _FEW = 0.05, 4
_SIGHTINGS_OF_A_RARE_VALUE = 8
_FAR_OFF, _BATCHES_FAR_OFF, _BATCHES_KEPT = 8, 4, 64
_UNIT_OF_NO_REWARD = 2.0**-40


def typical_size(distances: Tensor) -> Tensor:
    """The upper quartile of those that are not 0, or 0 if all are."""
    moved = distances[distances > 0]
    return moved.kthvalue(max(1, len(moved) * 3 // 4)).values if len(moved) else moved.sum()


def without_outliers(values: Tensor) -> Tensor:
    distances = (values - values.median()).abs()
    return values[distances <= _FENCE * typical_size(distances)]


class ObservationScale(nn.Module):
    """z = (x − center)·gain for each number of a vector or each channel of an image.

    Beyond `knee`, z grows only logarithmically: an error code does little harm, and a number that
    outgrows its early range keeps its order. So each is scaled once, by the first batch in which it
    varies. Until then its gain is 0, or in a grid that of its neighbours. A number that is only
    ever 0 or 1 is left as it is.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        is_large = len(shape) == 2 and math.prod(shape) > _LARGEST_TABLE
        self._is_picture = len(shape) >= 3 or is_large
        if self._is_picture:
            shape = (*shape[-3:-2], 1, 1)
        self.center, self.gain = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.knee = nn.Buffer(torch.tensor(_KNEE))
        self.has_center = nn.Buffer(torch.tensor(False))
        self.sightings = nn.Buffer(torch.zeros(shape))
        """Of a rare value, in a number that is otherwise constant."""

    def forward(self, values: Tensor) -> Tensor:
        z = (values - self.center) * self.gain
        knees = (z.abs() / self.knee).clamp(1.0, MOST_KNEES)
        return z.clamp(-self.knee, self.knee) * (1 + knees.log())

    @property
    def is_settled(self) -> bool:
        return bool(self.has_center and self.gain.all())

    def learn(self, batch: Tensor, *, waits: bool = True) -> list[int]:
        """Returns the numbers whose gain was 0 and no longer is. `batch` is on the CPU.

        A rare value may be an error code. If a vector `waits`, later batches can tell.
        """
        values = batch.movedim(-3, 1) if self.center.ndim == 3 else batch
        values = values.reshape(len(batch), self.center.numel(), -1)
        parts = self.center, self.gain, self.sightings
        center, gain, sightings = (part.cpu().flatten().clone() for part in parts)
        if is_first := not self.has_center:
            is_one_hot = _is_one_hot(values)
            center = values[0, :, 0].to(center).masked_fill(is_one_hot, 0)
            gain.fill_(is_one_hot)
        woken, waits = [], waits and self.center.ndim == 1
        varies = (values != center[:, None]).any(2).any(0) & (gain == 0)
        for number in varies.nonzero().flatten().tolist():
            seen = values[:, number].double()
            # With the constant that it was, in case the whole batch has moved.
            seen = torch.cat([seen, seen.new_full((1, seen.shape[1]), center[number].item())])
            sightings[number] += 1
            is_due = not waits or bool(sightings[number] >= _SIGHTINGS_OF_A_RARE_VALUE)
            if (found := self._center_and_spread(seen, is_due=is_due)) is not None:
                center[number], gain[number] = found[0], 1 / max(found[1], 1e-30)
                woken.append(number)
        if not waits:
            is_alike = self.center.ndim > 1 and gain.any()
            gain[gain == 0] = gain[gain > 0].median() if is_alike else 1
        for part, new in zip(parts, (center, gain, sightings), strict=True):
            part.copy_(new.view(part.shape))
        self.has_center.fill_(True)
        return [] if is_first else woken

    def _center_and_spread(self, seen: Tensor, *, is_due: bool) -> tuple[float, float] | None:
        """`seen` has a row for each observation."""
        usual, median = without_outliers(seen), seen.median()
        if ((usual == 0) | (usual == 1)).all():
            return 0, 1
        typical, differs = float(typical_size((seen - median).abs())), seen != median
        is_rare = differs.any(1).sum() < max(_RARE * len(seen), min(_FEW, len(seen) / _FEW))
        if is_rare and len(seen[differs].unique()) < _FEW:
            return (float(median), min(typical, 1)) if is_due else None
        squares = (usual - usual.mean()).square()
        spread = (squares.max() if self._is_picture else squares.mean()).sqrt()
        return float(usual.mean()), max(float(spread), typical / 2)


def _is_one_hot(values: Tensor) -> Tensor:
    """Whether they are all one-hot codes, of which a batch may show only a few."""
    hot = values.sum((1, 2))
    are_flags = ((values == 0) | (values == 1)).all()
    return are_flags & (hot == hot[0]).all() & (values != values[0]).any()


class RewardScale(nn.Module):
    """The unit of a network's outputs: the root mean square of a batch's rewards.

    An outlier has little say in the first batch. Later, the unit follows only a size that recurs,
    and by a power of two, which a layer can make up for exactly. While all rewards are 0 it is next
    to nothing, as Q then is.

    Args:
        share_of_outliers: How much of the size that rare rewards give a later batch counts.
    """

    def __init__(self, share_of_outliers: float = 1.0) -> None:
        super().__init__()
        self.share_of_outliers = share_of_outliers
        self.spread = nn.Buffer(torch.tensor(1.0))
        self.has_spread = nn.Buffer(torch.tensor(False))
        self.recent = nn.Buffer(torch.zeros(_BATCHES_KEPT))
        """The sizes of the latest batches that had any reward."""

    def learn(self, rewards: Tensor) -> float:
        """Returns the factor by which the unit is now to change. `rewards` are on the CPU."""
        sizes, unit, has_spread = rewards.double().abs(), float(self.spread), bool(self.has_spread)
        usual = sizes.clamp(max=_FENCE_OF_REWARDS * typical_size(sizes))
        size, whole = (float(each.square().mean().sqrt()) for each in (usual, sizes))
        if has_spread:
            size = max(self.share_of_outliers * whole, size)
        is_paid = 0 < size < math.inf
        self.has_spread.fill_(has_spread or is_paid)
        if not has_spread and unit == 1:  # The network has learnt nothing yet.
            self.spread.fill_(size if is_paid else _UNIT_OF_NO_REWARD)
            return 1
        if not is_paid:
            return 1
        if has_spread:
            recent = [size, *self.recent.tolist()[:-1]]
            self.recent.copy_(torch.tensor(recent))
            size = sorted(recent)[-_BATCHES_FAR_OFF]
            if not (size > unit * _FAR_OFF or 0 < min(recent) <= max(recent) < unit / _FAR_OFF):
                return 1
        return 2.0 ** round(math.log2(size / unit))


def reward_unit(network: nn.Module) -> Tensor | float:
    """The size of the rewards, if `network` has learnt one."""
    scale = getattr(network, "reward_scale", None)
    return 1.0 if scale is None else scale.spread
