"""Fonts for a user's labels, in whichever script they are written."""

import contextlib
import warnings
from collections.abc import Iterator

import matplotlib
from matplotlib import font_manager

from lightning_rl.errors import warn

_MOST_LETTERS_SHOWN = 8


@contextlib.contextmanager
def fonts_for(text: str) -> Iterator[None]:
    """Falls back on the installed fonts, with one warning if none of them has some letter."""
    families = list(matplotlib.rcParams["font.family"])
    missing = _lacking({letter for letter in text if letter.isprintable()}, families[0])
    for family in _installed_families() if missing else ():
        if (still_missing := _lacking(missing, family)) != missing:
            families.append(family)
            missing = still_missing
    if missing:
        warn(
            f"No installed font has {' '.join(sorted(missing)[:_MOST_LETTERS_SHOWN])}, so the "
            "figure shows boxes; the tables are right. Install a font that does, such as Noto "
            f"Sans CJK, delete {matplotlib.get_cachedir()}, and run the same command again."
        )
    with matplotlib.rc_context({"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _installed_families() -> list[str]:
    fonts = font_manager.fontManager.ttflist
    regular = {font.name for font in fonts if font.style == "normal" and font.weight in (400, 500)}
    # Last Resort draws a box for every letter, and cm* put symbols in the places of letters.
    return sorted(name for name in regular if not name.startswith(("Last Resort", "cm", ".")))


def _lacking(letters: set[str], family: str) -> set[str]:
    if not letters:
        return letters
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties([family])))
    return letters - set(map(chr, font.get_charmap()))
