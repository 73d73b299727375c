"""Generated scenes of different sizes, so that the recipe runs offline."""

import numpy as np
from PIL import Image, ImageDraw

from trainkit_recipes import Reading, Record

from .data import Scene

SHAPES = ("disc", "square", "triangle")


def generate(train: int = 240, val: int = 64) -> Reading:
    records = [_layout(seed) for seed in range(train + val)]
    ids = {name: number for number, name in enumerate(SHAPES, 1)}
    return Reading(
        records[:train], records[train:], {"ids": ids}, ["These are generated scenes; recipe.data=DIR reads your own."]
    )


def _layout(seed: int) -> Record:
    random = np.random.RandomState(seed)
    size = random.randint(56, 97, 2)
    boxes: list[np.ndarray] = []
    for _ in range(random.randint(4, 14) if seed % 16 != 15 else 0):  # some scenes are empty
        extent = random.randint(16, 32) + random.randint(0, 6, 2)
        corner = random.randint(0, size - extent)
        if not any((corner < other[2:]).all() and (corner + extent > other[:2]).all() for other in boxes):
            boxes.append(np.concatenate([corner, corner + extent]))
    table = np.array(boxes, dtype=np.float64).reshape(-1, 4)
    names = [SHAPES[number] for number in random.randint(0, len(SHAPES), len(table))]
    areas = (table[:, 2:] - table[:, :2]).prod(1)
    rows = np.column_stack([table, areas, np.zeros(len(table))]).tobytes()
    scene = Scene(seed + 1, seed, (int(size[0]), int(size[1])), names, rows)
    return Record(f"scene-{seed}", sorted(set(names)), float(size.prod()), scene, identity=seed)


def draw(scene: Scene) -> Image.Image:
    random = np.random.RandomState(scene.source)
    noise = random.randint(0, 40, (int(scene.size[1]), int(scene.size[0]), 3)) + random.randint(0, 60, 3)
    image = Image.fromarray(noise.astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for name, (x0, y0, x1, y1) in zip(scene.names, scene.boxes - [0, 0, 1, 1]):
        channels = random.randint(60, 170, 3)
        channels[SHAPES.index(name)] += 85  # a tint for each shape
        colour = tuple(channels.tolist())
        if name == "triangle":
            pen.polygon([(x0, y1), (x1, y1), ((x0 + x1) / 2, y0)], colour)
        elif name == "disc":
            pen.ellipse((x0, y0, x1, y1), colour)
        else:
            pen.rectangle((x0, y0, x1, y1), colour)
    return image
