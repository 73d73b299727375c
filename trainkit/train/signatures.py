"""Checks a section of settings against the signature that takes them: `Settings`, a recipe's or an optimiser's.

pydantic tests the values against the annotations, and this module puts its verdict into words.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from trainkit.errors import InputError, suggest
from trainkit.tree import SCALARS

T = TypeVar("T")
_SIMPLE = (*SCALARS, list)
# By the type of pydantic's error, whose context fills the gaps.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "none_required": "null",
    "literal_error": "{expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than": "below {lt:g}",
    "less_than_equal": "{le:g} or less",
}


def checked(kind: Callable[..., T], values: Mapping[str, object], section: str) -> T:
    """Check and build the settings of one section, such as "train"."""
    check_arguments(kind, values, section)
    return kind(**{key: without_numpy(value) for key, value in values.items()})


def check_arguments(
    target: Callable[..., object], values: Mapping[str, object], section: str, given: Collection[str] = ()
) -> None:
    """Refuse keys that `target` doesn't take or needs and lacks, and values that its simple annotations rule out."""
    while isinstance(target, functools.partial):
        target = target.func
    parameters = inspect.signature(target).parameters.values()
    takes_any_key = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    hints = _hints(target)
    for key, value in values.items():
        if key not in named and not takes_any_key:
            raise InputError(f"there is no setting {section}.{key}. {suggest(key, named, f'{section}.')}")
        is_default = key in named and value is named[key].default  # `size: int = None` is common
        if key in hints and not is_default:
            _check_value(f"{section}.{key}", without_numpy(value), hints[key])
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in values and name not in given:
            raise InputError(f"{section}.{name} has no default. Set it: {section}.{name}=...")


def without_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _hints(target: Callable[..., object]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(target.__init__ if inspect.isclass(target) else target, include_extras=True)
    except (NameError, TypeError):  # an annotation that only a type checker can resolve
        return {}


def _check_value(key: str, value: object, hint: Any) -> None:
    import pydantic  # it takes a tenth of a second, which `import trainkit` needn't

    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    simple = [option for option in options if _is_simple(option)]
    # A config has no way to write a tuple, a path or a module, so what stands for one can't be judged. But text can't
    # stand for torch's `lr: float | Tensor`.
    if len(simple) < len(options) and not (isinstance(value, str) and float in simple):
        return
    wanted = []
    for option in simple:
        try:
            pydantic.TypeAdapter(option).validate_python(value, strict=True)
            return
        except pydantic.ValidationError as invalid:
            error = invalid.errors()[0]
            wanted.append(_WANTED.get(error["type"], error["msg"]).format(**error.get("ctx", {})))
    if typing.get_origin(hint) is Literal:
        raise InputError(f"{key} can't be {value!r}. {suggest(value, typing.get_args(hint))}")
    words = " or ".join(wanted).replace("below inf", "finite")
    raise InputError(f"{key} can't be {value!r}. It must be {words}.")


def _is_simple(hint: Any) -> bool:
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    return hint in _SIMPLE or typing.get_origin(hint) is Literal
