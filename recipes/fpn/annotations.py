"""COCO JSON and Pascal VOC XML, parsed into one form. Nothing here looks at an image."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from trainkit import InputError
from trainkit_recipes import read_text

MAX_XML_BYTES = 2**24


class Box(NamedTuple):
    name: str  # of its class
    x: float
    y: float
    width: float
    height: float
    area: float | None
    is_crowd: bool  # or otherwise to be ignored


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


def _flag(value: Any) -> bool:
    return bool(value) and str(value).strip().lower() in ("1", "1.0", "true", "yes")


def _size(width: Any, height: Any) -> tuple[float, float] | None:
    size = (number_of(width or 0), number_of(height or 0))
    return size if min(size) > 0 else None


def _key(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, (int, float, str)):
        raise ValueError(f"{value!r} is no id")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _why(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons take most of a COCO file's memory, and are needed only where there is no box."""
    if entry.get("bbox"):
        entry.pop("segmentation", None)
    return entry


def read_coco(path: Path, dropped: Counter[str]) -> tuple[list[Photo], dict[str, Any]]:
    """The photos, and the file's id for each class name."""
    try:
        document = json.loads(read_text(path), object_hook=_without_outline)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a COCO file.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: it isn't valid JSON ({error.msg})."
        ) from None
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise InputError(f'{path} is no COCO file: it has no list of "images".')
    photos: dict[str, Photo] = {}
    names: dict[str, str] = {}
    ids: dict[str, Any] = {}
    used: dict[str, Any] = {}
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
            image, category = _key(entry["image_id"]), _key(entry["category_id"])
            if category not in names:
                raise ValueError(f"its category_id {entry['category_id']!r} isn't among the categories")
            if image not in photos:
                dropped["boxes dropped because their image isn't listed"] += 1
            elif (box := _coco_box(entry)) is None:
                dropped["annotations dropped because they have no box"] += 1
            else:
                area = number_of(entry["area"]) if entry.get("area") else None
                photos[image].boxes.append(Box(names[category], *box, area, _flag(entry.get("iscrowd"))))
                used.setdefault(names[category], ids[category])
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path}, {section}[{position}]: {_why(error)}.") from None
    # Roboflow lists an unused parent category, at times under the name of a real one.
    return list(photos.values()), {names[key]: id for key, id in ids.items()} | used


def _coco_box(entry: dict[str, Any]) -> tuple[float, float, float, float] | None:
    if bbox := entry.get("bbox"):
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise ValueError(f"its bbox must be [x, y, width, height], not {str(bbox)[:60]}")
        x, y, width, height = map(number_of, bbox)
        x, y, width, height = min(x, x + width), min(y, y + height), abs(width), abs(height)  # drawn backwards
        attributes = entry.get("attributes")
        if isinstance(attributes, dict) and (angle := math.radians(number_of(attributes.get("rotation") or 0))):
            # CVAT stores a turned box as it was before the turn. Take the upright box around it.
            cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
            across, down = width * cos + height * sin, width * sin + height * cos
            return x + (width - across) / 2, y + (height - down) / 2, across, down
        return x, y, width, height
    polygons = entry.get("segmentation")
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
    try:
        root = ElementTree.fromstring(read_text(path).lstrip())
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities, which aren't expanded. Remove its DOCTYPE.") from None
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


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _voc_box(item: Element) -> Box:
    corners = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
    for tag in ("name", *corners):
        if not _text(item, tag):
            raise KeyError(tag)
    x0, y0, x1, y1 = (number_of(_text(item, tag)) for tag in corners)
    (x0, x1), (y0, y1) = sorted((x0, x1)), sorted((y0, y1))
    left, top = max(x0 - 1, min(x0, 0)), max(y0 - 1, min(y0, 0))  # many tools count from 0
    is_click = x1 <= x0 or y1 <= y0
    width = 0 if is_click else x1 - left
    return Box(_text(item, "name"), left, top, width, y1 - top, None, _flag(_text(item, "difficult")))
