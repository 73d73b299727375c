import importlib
import os
from pathlib import Path

import pytest

from tests import ranks

os.environ["USE_HUB_KERNELS"] = "0"  # on a GPU, transformers would download kernels


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked exhaustive")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts whole jobs, needs a GPU or takes seconds; left out by --quick")
    config.addinivalue_line("markers", "exhaustive(but=ids): further cases of a mechanism, which run only with --all")


def is_left_to_all(item):
    marker = item.get_closest_marker("exhaustive")
    case = item.callspec.id if hasattr(item, "callspec") else None
    return marker is not None and case not in marker.kwargs.get("but", ())


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(is_left_to_all, items)))
        items[:] = [item for item in items if not is_left_to_all(item)]


def pytest_itemcollected(item):
    """Starting ranks on the simulated GPU takes long."""
    if item.path.parent.name == "gpu" or "cuda" in item.name:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _close_pools():
    yield
    for each in [*ranks.POOLS.values(), *ranks.NURSERIES.values()]:
        each.close()


@pytest.fixture
def data():
    """The folder of real data sets."""
    folder = os.environ.get("TRAINKIT_DATA")
    if not folder or not os.path.isdir(folder):
        pytest.skip("TRAINKIT_DATA names no folder")
    return Path(folder).resolve()


@pytest.fixture
def torch_geometric():
    """It lags behind the newest torch, and then fails with more than an ImportError."""
    try:
        return importlib.import_module("torch_geometric")
    except Exception as error:
        pytest.skip(f"PyTorch Geometric can't be imported: {type(error).__name__}: {error}")
