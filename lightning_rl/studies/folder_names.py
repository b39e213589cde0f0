"""A folder for each point, distinct on every file system and the same each time the study runs."""

import hashlib
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from lightning_rl.studies.plan import Point

_MOST_LETTERS = 80
_MOST_BYTES = 255


def folder_names(
    points: Sequence[Point], existing: Collection[str], was_run_in: Callable[[Point, str], bool]
) -> dict[Point, str]:
    """The plain name, or a marked one for points such as `<5` and `>5` that would share it."""
    plain = {p: _name(p, [label.text for label in p.labels.values()]) for p in points}
    older = {p: _name(p, [str(label.value) for label in p.labels.values()]) for p in points}
    marked = {p: _marked(p, plain[p]) for p in points}
    sharers = Counter(map(_folded, plain.values()))
    claims = Counter(name for p in points for name in {_folded(plain[p]), _folded(older[p])})

    # A point keeps the folder that it has, whichever points were added since.
    names: dict[Point, str] = {}
    free, spellings = set(existing), {_folded(name): name for name in sorted(existing)}
    for candidates in (marked, plain, older):
        for point, wanted in candidates.items():
            name = wanted if wanted in free else spellings.get(_folded(wanted), wanted)
            is_open = point not in names and name in free
            if is_open and (claims[_folded(name)] < 2 or was_run_in(point, name)):
                names[point] = name
                free.remove(name)

    taken = set(map(_folded, names.values()))
    for point, name in plain.items():
        is_own = sharers[_folded(name)] == 1 and _folded(name) not in taken
        names.setdefault(
            point, name if is_own and len(name.encode()) <= _MOST_BYTES else marked[point]
        )
    return names


def _name(point: Point, labels: Sequence[str]) -> str:
    axes = (axis.rpartition(".")[2] for axis in point.labels)
    words = [f"{axis}={label}" for axis, label in zip(axes, labels, strict=True)]
    name = re.sub(r"[^\w=,.+-]+", "_", ",".join(words)) or "base"
    if len(name) > _MOST_LETTERS:
        return f"{name[:_MOST_LETTERS]}-{zlib.crc32(name.encode()):08x}"
    return name


def _marked(point: Point, name: str) -> str:
    labels = ascii([(axis, label.text) for axis, label in point.labels.items()])
    start = name.encode()[: _MOST_BYTES - 13].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(labels.encode()).hexdigest()[:12]}"


def _folded(name: str) -> str:
    """Equal for names that macOS or Windows takes for one."""
    return unicodedata.normalize("NFD", name.upper().casefold()).rstrip(".")
