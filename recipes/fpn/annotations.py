"""COCO JSON and Pascal VOC XML, parsed into one form. Nothing here looks at an image."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict
from xml.etree import ElementTree

import msgspec

from trainkit import InputError
from trainkit_recipes import read_text

MAX_XML_BYTES = 2**24

# Its class's name, x, y, width and height, its area or else 0, and whether it is a crowd or otherwise to be ignored.
# There are millions, and a plain tuple is made several times as fast as a named one.
Box = tuple[str, float, float, float, float, float, bool]


@dataclass
class Photo:
    id: int | str
    file: str
    size: tuple[float, float] | None  # the width and height that the boxes refer to
    boxes: list[Box] = field(default_factory=list)
    path: Path | None = None


def number_of(value: Any) -> float:
    if type(value) is float and value - value == 0:  # the usual case, millions of times
        return value
    number = float(value.replace(",", ".") if isinstance(value, str) else value)
    if not math.isfinite(number):
        raise ValueError(f"{value!r} isn't a finite number")
    return number


def numbers_of(values: Sequence[Any]) -> Sequence[float]:
    try:
        if math.isfinite(sum(values, 0.0)):
            return values
    except TypeError:
        pass
    return list(map(number_of, values))


def _flag(value: Any) -> bool:
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def _size(width: Any, height: Any) -> tuple[float, float] | None:
    size = (number_of(width or 0), number_of(height or 0))
    return size if min(size) > 0 else None


def _key(value: Any) -> int | str:
    """Make 7, 7.0 and "7" one id."""
    if type(value) is int:
        return value
    if not isinstance(value, (int, float, str)):
        raise ValueError(f"{value!r} is no id")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return int(text) if text.removeprefix("-").isdecimal() and str(int(text)) == text else text


def _why(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


class _Annotation(TypedDict, total=False):
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    iscrowd: Any
    attributes: Any
    segmentation: msgspec.Raw  # polygons are most of a file, and are parsed only where there is no box


class _Document(TypedDict, total=False):
    images: Any
    categories: Any
    annotations: list[_Annotation]


def _document_in(path: Path) -> Any:
    text = read_text(path)
    try:
        try:
            return msgspec.json.decode(text, type=_Document)
        except (msgspec.DecodeError, UnicodeError):  # Python's own parser takes NaN, and names the line of a fault
            return json.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a COCO file.") from None
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise InputError(f"{where}: it isn't valid JSON ({error.msg}).") from None


def read_coco(path: Path, dropped: Counter[str]) -> tuple[list[Photo], dict[str, Any]]:
    """Give the photos, and the file's id for each class name."""
    document = _document_in(path)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise InputError(f'{path} is no COCO file: it has no list of "images".')
    photos: dict[int | str, Photo] = {}
    names: dict[int | str, str] = {}
    ids: dict[int | str, Any] = {}
    used: dict[int | str, None] = {}
    section, position = "", 0
    try:
        section = "categories"
        for position, entry in enumerate(document.get(section) or ()):  # noqa: B007
            name = str(entry["id"] if entry.get("name") in (None, "") else entry["name"]).strip()
            if names.setdefault(_key(entry["id"]), name) != name:
                raise ValueError(f"its id {entry['id']!r} is that of {names[_key(entry['id'])]!r} too")
            ids[_key(entry["id"])] = entry["id"]
        section = "images"
        for position, entry in enumerate(document[section]):  # noqa: B007
            if _key(entry["id"]) in photos:
                raise ValueError(f"its id {entry['id']!r} is another image's too")
            file = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]
            photos[_key(entry["id"])] = Photo(entry["id"], str(file), _size(entry.get("width"), entry.get("height")))
        section = "annotations"
        for position, entry in enumerate(document.get(section) or ()):  # noqa: B007
            photo, category = photos.get(_key(entry["image_id"])), _key(entry["category_id"])
            if category not in names:
                raise ValueError(f"its category_id {entry['category_id']!r} isn't among the categories")
            if photo is None:
                dropped["boxes dropped because their image isn't listed"] += 1
            elif (box := _coco_box(entry)) is None:
                dropped["annotations dropped because they have no box"] += 1
            else:
                x, y, width, height = box
                area, is_crowd = number_of(entry.get("area") or 0.0), _flag(entry.get("iscrowd"))
                photo.boxes.append((names[category], x, y, width, height, area, is_crowd))
                used[category] = None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}, {section}[{position}]: {_why(error)}.") from None
    # Roboflow lists an unused parent category, at times under the name of a real one.
    return list(photos.values()), {names[key]: ids[key] for key in [*ids, *reversed(used)]}


def _coco_box(entry: dict[str, Any]) -> tuple[float, float, float, float] | None:
    if bbox := entry.get("bbox"):
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise ValueError(f"its bbox must be [x, y, width, height], not {str(bbox)[:60]}")
        x, y, width, height = numbers_of(bbox)
        if width < 0 or height < 0:  # drawn backwards
            x, y, width, height = min(x, x + width), min(y, y + height), abs(width), abs(height)
        attributes = entry.get("attributes")
        if isinstance(attributes, dict) and (angle := math.radians(number_of(attributes.get("rotation") or 0))):
            # CVAT stores a turned box as it was before the turn. Take the upright box around it.
            cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
            across, down = width * cos + height * sin, width * sin + height * cos
            return x + (width - across) / 2, y + (height - down) / 2, across, down
        return x, y, width, height
    polygons = entry.get("segmentation")
    if isinstance(polygons, msgspec.Raw):
        polygons = json.loads(bytes(polygons))
    if not isinstance(polygons, list):
        return None
    points = [number_of(value) for polygon in polygons for value in polygon]
    if not points:
        return None
    left, top = min(points[::2]), min(points[1::2])
    return left, top, max(points[::2]) - left, max(points[1::2]) - top


def read_voc(path: Path) -> Photo | None:
    """None for XML of another kind. Boxes are 1-based and inclusive, and `difficult` ones are ignored like crowds."""
    if path.stat().st_size > MAX_XML_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_XML_BYTES // 2**20} MiB for one image's annotations.")
    text = read_text(path).lstrip()
    if "<!ENTITY" in text:
        raise InputError(f"{path} declares XML entities, which aren't expanded. Remove its DOCTYPE.")
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(f"{path} isn't valid XML: {error}.") from None
    if root.tag.lower() != "annotation":
        return None
    where = "size"
    try:
        size = _size(_text(root, "size/width"), _text(root, "size/height"))
        photo = Photo(path.stem, _text(root, "filename"), size)
        for number, item in enumerate(root.findall("object"), 1):
            where = f"object {number}"
            photo.boxes.append(_voc_box(item))
    except (KeyError, ValueError) as error:
        raise InputError(f"{path}, {where}: {_why(error)}.") from None
    return photo


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _voc_box(item: ElementTree.Element) -> Box:
    box = item.find("bndbox")
    texts = {"name": _text(item, "name")}
    texts |= {f"bndbox/{tag}": "" if box is None else _text(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")}
    for tag, text in texts.items():
        if not text:
            raise KeyError(tag)
    name, *corners = texts.values()
    x0, y0, x1, y1 = map(number_of, corners)
    (x0, x1), (y0, y1) = sorted((x0, x1)), sorted((y0, y1))
    left, top = max(x0 - 1, min(x0, 0)), max(y0 - 1, min(y0, 0))  # many tools count from 0
    is_click = x1 <= x0 or y1 <= y0
    width = 0 if is_click else x1 - left
    return name, left, top, width, y1 - top, 0.0, _flag(_text(item, "difficult"))
