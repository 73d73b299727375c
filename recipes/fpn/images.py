"""Finding the image that an annotation means, and decoding it so that the boxes match its pixels."""

import contextlib
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trainkit import InputError
from trainkit_recipes import find, split_named

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")  # others, such as EPS, would start a program
MAX_PIXELS = 170_000_000
_MASKS = {("SegmentationClass",), ("SegmentationObject",)}  # Pascal VOC's folders
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _parts(name: str) -> list[str]:
    """From the file's name up to the outermost folder."""
    return [_fold(part) for part in re.split(r"[\\/]", unquote(name))][::-1]


def _spellings(name: str) -> Iterator[str]:
    """Yield the file's name as it stands, then as a URL means it, and then without Label Studio's prefix."""
    yield name.replace("\\", "/").rpartition("/")[2]
    yield (plain := re.split(r"[\\/]|\?d=", unquote(name))[-1].partition("?")[0])
    yield _UPLOAD_PREFIX.sub("", plain)


def _in_common(one: Sequence[str], other: Sequence[str]) -> int:
    return next((k for k, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def _has_suffix_of(name: str, path: Path) -> bool:
    return path.suffix.lower() in name.lower()


def _without_rival_claims(names: list[str], paths: list[Path | None]) -> list[Path | None]:
    """A file that several names lead to stays with those that fit it best: cam2/001.jpg isn't cam1/001.jpg."""
    claims: dict[Path | None, list[int]] = {}
    for position, path in enumerate(paths):
        claims.setdefault(path, []).append(position)
    for path, positions in claims.items():
        if path and len(positions) > 1:
            fits = {position: _in_common(_parts(names[position]), _parts(str(path))) for position in positions}
            best = max(fits.values())
            for position in positions:
                if fits[position] < best:
                    paths[position] = None
    return paths


class ImageIndex:
    """The images under a folder. A name can lead only to one of these, never out of the folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.paths = [path for path in find(root, SUFFIXES) if path.parts[-2:-1] not in _MASKS]
        self._by_stem: dict[str, list[Path]] = {}
        self._splits: dict[tuple[str, ...], str | None] = {}
        for path in self.paths:
            self._by_stem.setdefault(_fold(path.stem), []).append(path)

    def split(self, path: Path) -> str | None:
        if (folder := path.parts[:-1]) not in self._splits:
            self._splits[folder] = split_named(*path.parent.relative_to(self.root).parts)
        return self._splits[folder]

    def locate(self, wanted: list[tuple[Path, list[str]]]) -> list[Path | None]:
        """The image for each (annotation file, names to try) of one split. A mere namesake never stands in for one."""
        if not wanted:
            return []
        source = wanted[0][0].absolute()
        folders = source.parts[len(self.root.absolute().parts) : -1]
        split = split_named(*folders, "" if source.suffix.lower() == ".xml" else source.name)
        options = [self._first_known(names) for _, names in wanted]

        # What holds for some images must hold for all: lying in this split's folder, and having the named suffix.
        if split and any(self.split(path) == split for _, found in options for path in found):
            options = [(name, [path for path in found if self.split(path) in (split, None)]) for name, found in options]
        if any(_has_suffix_of(name, path) for name, found in options for path in found):
            options = [(name, [path for path in found if _has_suffix_of(name, path)]) for name, found in options]
        paths = [self.choose(name, found, file, split) for (name, found), (file, _) in zip(options, wanted)]
        return _without_rival_claims([name for name, _ in options], paths)

    def _first_known(self, names: list[str]) -> tuple[str, list[Path]]:
        for name in names:
            found = self.candidates(name)
            if found:
                return name, found
        return "", []

    def candidates(self, name: str) -> list[Path]:
        for spelling in _spellings(name):
            stem, suffix = os.path.splitext(spelling)
            if found := self._by_stem.get(_fold(stem if suffix.lower() in SUFFIXES else spelling)):
                return found
        return []

    def choose(self, name: str, found: list[Path], source: Path, split: str | None) -> Path | None:
        """Of files with the right name: the best match of folders, in the right split, nearest to the annotations."""
        if len(found) < 2:
            return found[0] if found else None
        wanted = _parts(name)

        def fit(path: Path) -> tuple[int, ...]:
            parts = [_fold(part) for part in path.parts][::-1]
            matching = _in_common(wanted[1:], parts[1:])
            near = _in_common(path.parts, source.parts)
            usual = path.parent == source.parent or parts[1] in ("jpegimages", "images")
            return matching, self.split(path) == split, near, parts[0] == wanted[0], usual, name.endswith(path.name)

        best, second = sorted(found, key=fit, reverse=True)[:2]
        if fit(best) == fit(second):
            raise InputError(f"{source}: the image {name!r} could be {best} or {second}. Put its folder into the name.")
        return best


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about size, where the limit here decides, and about odd metadata
            with Image.open(path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} is over the limit of {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."
        ) from None
    except (OSError, SyntaxError, EOFError) as error:
        raise InputError(f"can't read the image {path}: {error}. Replace it, or take it out of the data.") from None


def _is_turned(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        return (image.height, image.width) if _is_turned(image) else image.size


def load(path: Path, labelled: tuple[float, float], size: tuple[int, int]) -> Image.Image:
    """The image as RGB of `size`. `labelled` is the size that its boxes refer to.

    Tools differ in whether they apply an EXIF rotation. It is applied unless that size shows that the tool didn't.
    """

    def fits(width: int, height: int) -> bool:  # also where the images were scaled after labelling
        return abs(width * labelled[1] - height * labelled[0]) <= 0.02 * width * labelled[1] + sum(labelled)

    with _opened(path) as image:
        image = _with_all_bits(image, path)
        stored = image.size
        if fits(*(stored[::-1] if _is_turned(image) else stored)):
            image.draft(None, (2 * max(size),) * 2)  # a large JPEG decodes faster at a fraction of its size
            image = ImageOps.exif_transpose(image)
        elif not fits(*stored):
            raise InputError(
                f"{path} is {stored[0]}x{stored[1]}, but its annotations say {labelled[0]:g}x{labelled[1]:g}, "
                "so the boxes wouldn't match. Export the images and annotations together."
            )
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to white
            image = _eight_bits(image)
        return image.convert("RGB").resize(size, Image.Resampling.BILINEAR)


def _with_all_bits(image: Image.Image, path: Path) -> Image.Image:
    """Of 16-bit colours Pillow keeps the high bytes, which are nearly 0 for a 10-bit camera.

    Told the opposite byte order, it gives the low ones.
    """
    tiles = getattr(image, "tile", [])
    if not tiles or not re.search(r"RGBA?;16[BLN]", str(tiles[0].args)):
        return image
    high = np.asarray(image.convert("RGB"), dtype=np.float32)
    if high.max() >= 64:
        return image
    with Image.open(path, formats=FORMATS) as again:
        again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in again.tile]
        whole = _scaled(256 * high + np.asarray(again.convert("RGB")), least_white=255)
    whole.info = image.info
    return whole


def _other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_other_byte_order(arguments[0]), *arguments[1:])
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")


def _eight_bits(image: Image.Image) -> Image.Image:
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    return _scaled(pixels, least_white=255 if image.mode.startswith("I;16") else 1)


def _scaled(pixels: np.ndarray, least_white: int) -> Image.Image:
    """A camera's 10, 12 or 14 bits are stored in 16, and the file seldom says so."""
    whites = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16)]
    white = next((white for white in whites if white >= max(pixels.max(), least_white)), whites[-1])
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))
