"""Pictures drawn by code, to calibrate on when the user gives none."""

import random
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SIDE = 512
_SHAPES = 24
_LINE_HEIGHT = 28


def drawn_picture(seed: int) -> Image.Image:
    """Clouds with a photograph's spectrum; shapes on most, and on some a page of letters."""
    chance = random.Random(seed)
    picture = _clouds(chance)
    draw = ImageDraw.Draw(picture)
    for _ in range(_SHAPES if seed % 4 else 0):
        left, right = sorted(chance.sample(range(_SIDE), 2))
        top, bottom = sorted(chance.sample(range(_SIDE), 2))
        shape = getattr(draw, chance.choice(["ellipse", "rectangle", "line"]))
        shape((left, top, right, bottom), fill=tuple(chance.randbytes(3)))
    if seed % 4 == 3:
        draw.rectangle((0, _SIDE // 4, _SIDE, _SIDE), fill="white")
        font = ImageFont.load_default(_LINE_HEIGHT * 3 // 4)
        for top in range(_SIDE // 4, _SIDE, _LINE_HEIGHT):
            line = "".join(chance.choices(string.ascii_letters + string.digits + " " * 12, k=48))
            draw.text((4, top), line, fill="black", font=font)
    return picture


def _clouds(chance: random.Random) -> Image.Image:
    total = np.zeros((_SIDE, _SIDE, 3))
    sides = [2 << octave for octave in range(8)]
    for side in sides:
        noise = Image.frombytes("RGB", (side, side), chance.randbytes(3 * side * side))
        total += np.asarray(noise.resize((_SIDE, _SIDE))) - 127.5
    return Image.fromarray((127.5 + total / len(sides) ** 0.5).clip(0, 255).astype(np.uint8))
