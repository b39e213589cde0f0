"""The one reading and writing of YAML, under which a value comes back as it was written."""

import math
import re
from collections.abc import Callable
from typing import Any

import yaml

_SCIENTIFIC = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_TAG = "tag:yaml.org,2002:"
_MOST_VALUES = 1_000_000
_ODD_BLANK = re.compile("[\t\xa0\u2007\u202f\u3000]")  # From editors, web pages and input methods


class Quoted(str):
    """Text such as "010" or "off", which would be something else if it were read again."""

    __slots__ = ()


class Unquoted(str):
    """A number, a truth value or a null as it was typed, with the `value` that YAML gives it."""

    value: Any


def load(text: str) -> Any:
    return values_of(load_as_typed(text))


def load_as_typed(text: str) -> Any:
    """Each scalar is still text, so that the keys `1.1` and `1.10` are two."""
    return yaml.load(text, _Loader)


def values_of(typed: Any) -> Any:
    """What `load_as_typed` gave, with each `Unquoted` replaced by its value."""
    if isinstance(typed, list):
        return [values_of(entry) for entry in typed]
    if not isinstance(typed, dict):
        return typed.value if isinstance(typed, Unquoted) else typed
    spellings: dict[Any, str] = {}
    for key in typed:
        if (first := spellings.setdefault(_key(key), key)) is not key:
            raise yaml.YAMLError(f"the keys {first} and {key} are equal. Put them in quotes.")
    return {key: values_of(typed[spelling]) for key, spelling in spellings.items()}


def _key(typed: Any) -> Any:
    is_word = isinstance(typed, str) and typed.lower() in ("on", "off", "yes", "no")
    return str(typed) if is_word or isinstance(typed, Quoted) else values_of(typed)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def read_value(text: str) -> Any:
    """What the text of a flag would mean as a value in a config file."""
    try:
        value = text if text.lstrip().startswith("#") else load(text)
    except yaml.YAMLError:
        return text
    return _text(text) if isinstance(value, str) and not is_in_quotes(text) else value


def write_value(value: Any) -> str:
    """The text of a flag that means `value`."""
    if isinstance(value, str) and not isinstance(value, Quoted):
        return value
    listed = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=math.inf
    )
    return listed.strip()[1:-1]


def is_in_quotes(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def scientific_number(text: str) -> int | float | None:
    """`1e5` as an int, so that it can be a count; `1e-4` as a float; `None` for other text."""
    if not _SCIENTIFIC.match(text):
        return None
    number = float(text.replace("_", ""))
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def _text(text: str) -> str:
    return Quoted(text) if _needs_quotes(text) else text


def _needs_quotes(text: str) -> bool:
    if re.fullmatch(r"[-\d.e\s]*", text):  # jsonargparse takes more for numbers than YAML, as 09.
        return True
    try:
        node = yaml.compose(text, _Loader)
    except yaml.YAMLError:
        return False
    return node is None or node.tag != f"{_TAG}str" or is_in_quotes(text)


class _Resolver(yaml.resolver.Resolver):
    """Takes `1e5` for a number, and a date or `=` for text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_plain = kind is yaml.ScalarNode and implicit[0]
        if is_plain and (number := scientific_number(value)) is not None:
            return _TAG + type(number).__name__
        tag = super().resolve(kind, value, implicit)
        return f"{_TAG}str" if tag in (f"{_TAG}timestamp", f"{_TAG}value") else tag


class _Loader(_Resolver, yaml.SafeLoader):
    """Takes any blank for a space, and refuses a key given twice where YAML would take the last."""

    def __init__(self, stream: str) -> None:
        yaml.SafeLoader.__init__(self, stream)
        self._written = self.buffer
        self.buffer = self._spaced = _ODD_BLANK.sub(" ", self._written)

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        self._refuse_tab_as_indent()

    def _refuse_tab_as_indent(self) -> None:
        """Its width is unknown, and so is the key under which the line belongs."""
        before = self._written[self.pointer - self.column : self.pointer]
        if "\t" in before and before.isspace() and not self.flow_level and self.peek() not in "#\0":
            raise yaml.YAMLError(f"line {self.line + 1} is indented with a tab. Use spaces.")

    def scan_plain_spaces(self, indent: int, start_mark: Any) -> Any:
        spaces = super().scan_plain_spaces(indent, start_mark)
        self._refuse_tab_as_indent()
        return spaces

    def scan_flow_scalar(self, style: str) -> Any:
        return self._scan_as_written(super().scan_flow_scalar, style)

    def scan_block_scalar(self, style: str) -> Any:
        return self._scan_as_written(super().scan_block_scalar, style)

    def _scan_as_written(self, scan: Callable[[str], Any], style: str) -> Any:
        self.buffer = self._written
        token = scan(style)
        self.buffer = self._spaced
        return token

    def construct_document(self, node: yaml.Node) -> Any:
        waiting, count = [node], 0
        while waiting:  # Aliases can make a few lines endless.
            if isinstance(each := waiting.pop(), yaml.CollectionNode):
                is_mapping = isinstance(each, yaml.MappingNode)
                waiting += [value for _, value in each.value] if is_mapping else each.value
                if (count := count + len(each.value)) > _MOST_VALUES:
                    raise yaml.YAMLError("it holds too many values. Mend its aliases.")
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    raise yaml.YAMLError(
                        f"the key {key.value!r} is given twice, on lines {lines[key.value]} and "
                        f"{line}. Keep one."
                    )
                lines[key.value] = line
        return node

    def construct_text(self, node: yaml.ScalarNode) -> str:
        is_plain = node.style is None and node.tag == self.resolve(type(node), node.value, (1, 0))
        return node.value if is_plain else _text(node.value)

    def construct_count(self, node: yaml.ScalarNode) -> int:
        number = scientific_number(node.value)
        return self.construct_yaml_int(node) if number is None else int(number)


def _as_typed(construct: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Unquoted]:
    def construct_unquoted(loader: _Loader, node: yaml.ScalarNode) -> Unquoted:
        typed = Unquoted(node.value)
        try:
            typed.value = construct(loader, node)
        except (ValueError, KeyError, IndexError):
            line = node.start_mark.line + 1
            raise yaml.YAMLError(f"line {line} has a bad value. Put text in quotes.") from None
        return typed

    return construct_unquoted


class _Dumper(_Resolver, yaml.SafeDumper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        yaml.SafeDumper.__init__(self, *args, **kwargs)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _ODD_BLANK.search(text) else "'" if isinstance(text, Quoted) else None
        return self.represent_scalar(f"{_TAG}str", str(text), style)


_Loader.add_constructor(f"{_TAG}str", _Loader.construct_text)
_Loader.add_constructor(f"{_TAG}int", _as_typed(_Loader.construct_count))
_Loader.add_constructor(f"{_TAG}float", _as_typed(_Loader.construct_yaml_float))
_Loader.add_constructor(f"{_TAG}bool", _as_typed(_Loader.construct_yaml_bool))
_Loader.add_constructor(f"{_TAG}null", _as_typed(_Loader.construct_yaml_null))
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Quoted, _Dumper.represent_text)
