import os
from pathlib import Path

import pytest

from tests import ranks

os.environ["USE_HUB_KERNELS"] = "0"  # on a GPU, transformers would download kernels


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
