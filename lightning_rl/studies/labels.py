"""What a point is called on one axis."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from lightning_rl._utils import yaml_text

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class Label:
    text: str
    value: Any
    """What YAML makes of it, after which release 0.1 named the point's folder."""

    def __str__(self) -> str:
        return one_line(self.text)

    @property
    def number(self) -> float | None:
        """As a reader takes it, for whom 010 is ten."""
        is_decimal = type(self.value) in (int, float) and is_number(self.text.replace("_", ""))
        return float(self.text.replace("_", "")) if is_decimal else None


def label_of_name(name: str, *, is_exact: bool) -> Label:
    """A key of the study file. Unless `is_exact`, 1_000 is 1000, which other programs can read."""
    label = Label(str(name), name.value if isinstance(name, yaml_text.Unquoted) else str(name))
    return label if is_exact or label.number is None else Label(name.replace("_", ""), label.value)


def labels_of_values(values: list[Any]) -> list[Label]:
    """Text is put in quotes where it would look like another of the values, as "1" beside 1."""
    others = {_label_of_value(value).text for value in values if not isinstance(value, str)}
    return [
        Label(f"'{v}'", v) if isinstance(v, str) and v in others else _label_of_value(v)
        for v in values
    ]


def _label_of_value(value: Any) -> Label:
    if isinstance(value, str) or type(value) in (int, float):
        return Label(str(value), value)
    return Label(json.dumps(value, default=str, ensure_ascii=False), json.dumps(value, default=str))


def is_number(text: str) -> bool:
    is_decimal = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text, re.ASCII)
    return bool(is_decimal) and math.isfinite(float(text))


def one_line(text: str) -> str:
    """With each line break or other control character spelt out, as `\\n`."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)
