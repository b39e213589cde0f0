"""Finds a mistake in any point before a trial runs, without parsing each point by itself.

A parse costs a tenth of a second, and one more flag in it a few thousandths. So the points that
choose the same classes share one parse, which is given each kind of value that any of them has.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lightning_rl.errors import ConfigurationError
from lightning_rl.studies.plan import Point, Study, flag

Parse = Callable[[Sequence[list[str]]], Sequence[Any]]
"""Gives the settings for each list of arguments of `fit`, or raises."""

_NEEDS = {
    "trainer.devices": ((1, "1"), "runs on one device; --jobs runs several trials at once"),
    "trainer.num_nodes": ((1,), "runs on one node; --shard spreads the trials"),
    "trainer.logger": ((None, True), "is measured from its default TensorBoard events"),
    "data.init_args.seed": ((None,), "takes its seed from `seeds`"),
}
_ACCELERATOR = "trainer.accelerator"


def check_points(study: Study, parse: Parse) -> set[Point]:
    """Returns the points that ask for the CPU."""
    deciding = _deciding_keys(study)

    def check(points: Sequence[Point]) -> set[Point]:
        groups: dict[Hashable, list[Point]] = {}
        for point in points:
            kinds = tuple(_kind(k, value) for k, value in point.settings.items() if k in deciding)
            groups.setdefault(kinds, []).append(point)
        try:
            parsed = parse([_joint_arguments(study, group) for group in groups.values()])
        except ConfigurationError as error:
            if len(points) == 1:
                where = f" (At the point {points[0]}.)" if study.axes else ""
                raise ConfigurationError(f"{error}{where}") from None
        else:
            for settings in parsed:
                _require_fit_for_a_trial(settings)
            pairs = zip(groups.values(), parsed, strict=True)
            return {
                p for group, settings in pairs if settings[_ACCELERATOR] == "cpu" for p in group
            }
        # Halving finds the point, or shows that the points only clash with each other.
        half = len(points) // 2
        return check(points[:half]) | check(points[half:])

    return check(study.points)


def _deciding_keys(study: Study) -> set[str]:
    """Those that are looked at here, and those that other keys reach into, as a class is."""
    keys = {key for point in study.points for key in point.settings}
    paths = {_path(key) for key in (*_NEEDS, _ACCELERATOR, "config")}
    paths |= {path[:end] for path in (*paths, *map(_path, keys)) for end in range(len(path))}
    return {key for key in keys if _path(key) in paths}


def _path(key: str) -> tuple[str, ...]:
    return tuple(word for word in key.split(".") if word not in ("init_args", "class_path"))


def _joint_arguments(study: Study, points: Sequence[Point]) -> list[str]:
    """Those of the first point, and then each setting of a kind that is not yet among them."""
    arguments = study.arguments(points[0])
    seen = {_kind(key, value) for key, value in points[0].settings.items()}
    for point in points[1:]:
        for key, value in point.settings.items():
            if (kind := _kind(key, value)) not in seen:
                seen.add(kind)
                arguments.append(flag(key, value))
    return arguments


def _kind(key: str, value: Any) -> Hashable:
    """Equal for settings that the parser cannot tell apart. Only the Trainer's look at a number."""
    if isinstance(value, dict):
        return key, tuple((name, _kind(key, entry)) for name, entry in value.items())
    if isinstance(value, list):
        return key, len(value), frozenset(_kind(key, entry) for entry in value)
    is_any_number = type(value) in (int, float) and not key.startswith("trainer")
    return key, type(value).__name__, None if is_any_number else repr(value)


def _require_fit_for_a_trial(settings: Any) -> None:
    for key, (allowed, reason) in _NEEDS.items():
        if settings.get(key) not in allowed:
            raise ConfigurationError(
                f"Remove {key} from the study and its config: a trial {reason}."
            )
