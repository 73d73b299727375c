import enum
import os

import numpy as np
import pytest
import torch

from trainkit import fingerprint


class Label(str, enum.Enum):
    CAT = "cat"


class PathOfBytes(os.PathLike):
    def __fspath__(self):
        return b"images/cat.png"


LEAVES = {
    "text": ["cat", "images/cat.png", b"cat", Label.CAT],
    "numpy's text": [np.str_("cat"), np.str_("images/cat.png"), np.bytes_(b"cat")],
    "a path of bytes": [PathOfBytes()],
    "numbers": [1, 2.5, True, np.float32(3), list(range(300)), np.arange(600).reshape(20, 30)],
    "tensors": [torch.tensor(1), torch.linspace(0, 1, 600).view(20, 30).T, torch.ones(3, dtype=torch.bfloat16)],
}


@pytest.mark.parametrize("kind", LEAVES)
def test_a_sampled_digest_is_the_digest_of_the_fingerprints_that_checkpoints_store(kind):
    samples = [{"input": leaf, "number": number} for number, leaf in enumerate(LEAVES[kind])]
    expected = fingerprint.digest([list(fingerprint.of(sample).values()) for sample in samples])
    assert fingerprint.sampled_digest(samples) == expected
