"""Records the arguments that a recipe was constructed with, so that `fit` can hold a resume to them as a command does.

Its attributes wouldn't do: they may have other names, and training may change them.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainkit.tree import SCALARS

MAX_ITEMS = 256  # of a list, dict or tensor. A longer one is data, which is compared by its samples
MAX_DEPTH = 4
_KEY = "_constructor_arguments"
_OBJECT = object()  # stands for whatever can't be stored or compared


class _SignatureOfInit:
    """Gives `inspect` the signature of a class's `__init__`, where it might take that of `__new__`."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature | None:
        if instance is not None:
            return None
        has_init = owner.__init__ is not object.__init__
        return inspect.signature(types.MethodType(owner.__init__, owner)) if has_init else inspect.Signature()


class RecordsArguments:
    __signature__ = _SignatureOfInit()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls.__init__ is object.__init__ and (args or kwargs):
            raise TypeError(f"{cls.__name__}() takes no arguments")
        new: Any = super().__new__  # a mixin's gets the arguments, which object's refuses
        self = new(cls) if new is object.__new__ else new(cls, *args, **kwargs)
        with contextlib.suppress(TypeError):  # `__init__` reports arguments that don't fit
            bound = inspect.signature(cls).bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
            for name, parameter in bound.signature.parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD:
                    named |= named.pop(name)
            vars(self)[_KEY] = _plain(named, 0)
        return self


def arguments_of(recipe: object) -> dict[str, Any]:
    """Give the constructor's arguments by name, as far as they are plain data or paths."""
    return vars(recipe).get(_KEY, {})


def _plain(value: Any, depth: int) -> Any:
    """Copy a value as plain data. Enums, dtypes and torch's layers and functions stand by their names."""
    if isinstance(value, (enum.Enum, torch.dtype)):
        return str(value)
    if type(value) in SCALARS or isinstance(value, os.PathLike):
        return value
    if isinstance(value, torch.nn.Module):
        settings = {name: vars(value).get(name) for name in getattr(type(value), "__constants__", ())}
        return {"class": type(value).__name__} | {
            name: each for name, each in settings.items() if type(each) in SCALARS
        }
    if inspect.isroutine(value) or inspect.isclass(value):
        return {"name": value.__name__} if str(getattr(value, "__module__", "")).startswith("torch") else _OBJECT
    with contextlib.suppress(Exception):  # such as a meta tensor, or a config with a missing value
        if type(value) in (torch.Tensor, np.ndarray) or isinstance(value, np.generic):
            return _plain(value.tolist(), depth) if np.prod(value.shape) <= MAX_ITEMS else _OBJECT
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
            value = vars(value)
        if isinstance(value, tuple) and not value:
            return []
        # An empty list or dict may be there to be filled.
        if isinstance(value, (Mapping, Sequence)) and depth < MAX_DEPTH and (0 < len(value) <= MAX_ITEMS or not depth):
            if isinstance(value, Mapping):
                children = {str(key): _plain(child, depth + 1) for key, child in value.items()}
                return {key: child for key, child in children.items() if child is not _OBJECT}
            if isinstance(value, (list, tuple)):
                return [child for item in value if (child := _plain(item, depth + 1)) is not _OBJECT]
    return _OBJECT
