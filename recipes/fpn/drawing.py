"""An image with its predicted boxes, and labels that don't cover each other."""

import itertools
from collections.abc import Iterator

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .data import Scene

SHOWN = 0.4  # the least score, unless recipe.min_score is set
_COLOURS = ("#ff3b30", "#34c759", "#00a2ff", "#ffcc00", "#d65bff", "#00e0d0", "#ff9500", "#ffffff")

Rectangle = tuple[float, float, float, float]


def picture(
    image: Image.Image, scene: Scene, detections: dict[str, Tensor], names: list[str], least: float = SHOWN
) -> Image.Image:
    """Draw the boxes that score at least so much. The best get the first choice of a place for their labels."""
    zoom = max(1, round(640 / max(image.size)))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC)
    pen, scale = ImageDraw.Draw(image), image.width / scene.size[0]
    pen.font = ImageFont.load_default(14)
    rows = sorted(zip(*(detections[key].tolist() for key in ("scores", "labels", "boxes"))), reverse=True)
    labels: list[tuple[Rectangle, str, str]] = []
    for score, label, corners in [row for row in rows if row[0] >= least]:
        x0, y0, x1, y1 = (value * scale for value in corners)
        colour, text = _COLOURS[label % len(_COLOURS)], f"{' '.join(names[label].split())[:30]} {score:.2f}"
        pen.rectangle((x0, y0, x1, y1), outline=colour, width=2)
        _, _, width, height = pen.textbbox((0, 0), f"{text}g")
        place = free_place((x0, y0, x1, y1), (width, height + 1), image.size, [taken for taken, _, _ in labels])
        if place:
            pen.line((x0, y0, place[0], place[1]), colour)
            labels.append((place, text, colour))
    for place, text, colour in labels:
        pen.rectangle(place, fill=colour)
        pen.text((place[0] + 3, place[1]), text, fill="black")
    return image


def free_place(
    box: Rectangle, size: tuple[float, float], within: tuple[int, int], taken: list[Rectangle]
) -> Rectangle | None:
    """For a label of that size, as near to the box as can be."""
    width, height = size
    for x, y in _corners(box, width, height):
        x, y = max(0, min(x, within[0] - width)), max(0, min(y, within[1] - height))
        if not any(x <= x1 and x0 <= x + width and y <= y1 and y0 <= y + height for x0, y0, x1, y1 in taken):
            return x, y, x + width, y + height
    return None


def _corners(box: Rectangle, width: float, height: float) -> Iterator[tuple[float, float]]:
    x0, y0, x1, y1 = box
    yield from itertools.product((x0, x1 - width), (y0 - height, y0 + 1, y1 - height, y1 + 1))
    for steps, columns, direction in itertools.product(range(1, 8), (0, 1, -1), (1, -1)):
        yield x0 + columns * (width + 1), y0 + direction * steps * (height + 1)
