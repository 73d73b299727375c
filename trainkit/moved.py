"""Keeps pickles from earlier releases loadable. They name classes by modules that have moved."""

import importlib
import sys

_NOW_AT = {
    "trainkit.nn.pooling": "trainkit.nn.batchnorm_op",  # the `Tag` in each synchronised layer
    "trainkit.comm.reduce": "trainkit.collectives.reduce",  # `Mean`
    "trainkit.comm.world": "trainkit.world",  # `World`
}


def register_old_names() -> None:
    for old, new in _NOW_AT.items():
        sys.modules[old] = importlib.import_module(new)
