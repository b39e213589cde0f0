"""The errors that a user can fix, and the argument checks that raise them."""

import difflib
import importlib.util
import math
import warnings
from collections.abc import Iterable
from numbers import Real

__all__ = ["CheckpointError", "ConfigurationError", "LightningRLError", "NonFiniteError"]


class LightningRLError(Exception):
    """An error whose message names its cause and its fix; the CLI prints it without a trace."""


class ConfigurationError(LightningRLError, ValueError):
    """A setting is out of range, or does not fit the other settings."""


class NonFiniteError(LightningRLError, FloatingPointError):
    """A reward, an observation, the loss or a weight is NaN or infinite."""


class CheckpointError(LightningRLError, RuntimeError):
    """A checkpoint cannot be read, written or resumed."""


class NotYetError(LightningRLError, AttributeError):
    """A part is asked for before a fit has made it."""


def require_count(name: str, value: object, *, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as a plain `int`. Whole floats such as `1e5` and NumPy integers pass."""
    number = _as_float(value)
    if not (number.is_integer() and number >= minimum):
        raise ConfigurationError(
            f"{name} must be a whole number of at least {minimum}, but is {value!r}."
        )
    if number > maximum:
        raise ConfigurationError(f"{name} is {value!r}, above the limit of {maximum:,}. Lower it.")
    return value if isinstance(value, int) else int(number)


def optional_count(name: str, value: object) -> int | None:
    return None if value is None else require_count(name, value)


def require_between(
    name: str, value: object, low: float, high: float = math.inf, *, ends: str = "[]"
) -> float:
    """Return `value` as a finite `float` in the interval; `ends` gives its two brackets."""
    number = _as_float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below and math.isfinite(number)):
        closing = ")" if math.isinf(high) else ends[1]
        raise ConfigurationError(
            f"{name} must be a number in {ends[0]}{low:g}, {high:g}{closing}, but is {value!r}."
        )
    return number


def require_positive(name: str, value: object) -> float:
    return require_between(name, value, 0, ends="()")


def require_choice(name: str, value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    if value not in choices:
        raise ConfigurationError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}."
            f"{suggestion(str(value), choices)}"
        )
    return str(value)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Name the extra that brings `module`, if that is not installed."""
    if importlib.util.find_spec(module) is None:
        raise ConfigurationError(
            f"{purpose} needs {module}. Install the {extra} extra: pip install '.[{extra}]' in "
            "the checkout of lightning_rl."
        )


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _as_float(value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf
