"""Frames as an animated GIF."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SHORTEST_SIDE = 160
_FRAME_MILLISECONDS = 40


def as_gif(frames: Sequence[NDArray[Any]]) -> bytes:
    """Frames are `(height, width)` or `(height, width, 3)`, of bytes or of floats up to 1."""
    first, *rest = map(_picture, frames)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0)
    return file.getvalue()


def _picture(frame: NDArray[Any]) -> Image.Image:
    frame = frame[..., 0] if frame.shape[2:] == (1,) else frame
    pixels = (frame * 255 if frame.dtype.kind in "fb" else frame).clip(0, 255).astype(np.uint8)
    zoom = -(-_SHORTEST_SIDE // min(pixels.shape[:2]))
    return Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
