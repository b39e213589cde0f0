"""A config's lists, as the tuples and arrays that an env or a wrapper asks for."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_TAKES_A_LIST = re.compile(r"\b(list|sequence|iterable|collection|arraylike)\b", re.IGNORECASE)


def as_declared(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """YAML can write only lists. The parameter's annotation or its default says what is meant."""
    try:
        parameters = inspect.signature(factory).parameters
    except (ValueError, TypeError):  # Some built-in functions have no signature.
        return dict(arguments)
    return {
        name: _converted(value, parameters[name]) if name in parameters else value
        for name, value in arguments.items()
    }


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    # As text, since annotations often name types that are imported only for type checkers.
    declared = str(parameter.annotation).lower()
    if not isinstance(value, list) or _TAKES_A_LIST.search(declared.partition("[")[0]):
        return value
    if "ndarray" in declared or isinstance(parameter.default, np.ndarray):
        return np.array(value)
    if "tuple" in declared or isinstance(parameter.default, tuple):
        return _as_tuples(value)
    return value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
