import random
import zipfile

import pytest
import safetensors.torch
import torch
from torch.utils.serialization import config

from trainkit import InputError
from trainkit.checkpoint import io, weights
from trainkit.comm.group import Group

STATE = {"step": 3, "weight": torch.linspace(1, 2, 50), "twin": torch.linspace(1, 2, 50), "none": torch.ones(0)}
STATE |= {"view": STATE["weight"][5:9], "half": torch.ones(3).bfloat16(), "sparse": torch.eye(2).to_sparse()}


def assert_loads(path):
    torch.testing.assert_close(io.load(path), STATE, rtol=0, atol=0)


def repack(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, change(content) if name.endswith("/data/0") else content)


def test_no_flipped_bit_gives_other_values(tmp_path):
    path = tmp_path / "state.pt"
    io.save(STATE, path, with_checksums=True)
    whole = path.read_bytes()
    entry = whole.index(b"/data/0", whole.index(b"PK\1\2"))
    marks_a_folder = (whole.rindex(b"PK\1\2", 0, entry) + 38, 0x10)
    draw = random.Random(0)
    for place, bit in [marks_a_folder, *((draw.randrange(len(whole)), 1 << draw.randrange(8)) for _ in range(1000))]:
        damaged = bytearray(whole)
        damaged[place] ^= bit
        path.write_bytes(damaged)
        try:
            assert_loads(path)
        except InputError:
            continue
        assert (place, bit) != marks_a_folder


def test_a_repacked_checkpoint_loads_unless_its_values_have_changed(tmp_path):
    path = tmp_path / "state.pt"
    with config.patch("save.compute_crc32", False):
        io.save(STATE, path, with_checksums=True)
    torch.testing.assert_close(torch.load(path, weights_only=True), STATE)
    repack(path, lambda content: content)
    assert_loads(path)
    repack(path, lambda content: content[::-1])
    with pytest.raises(InputError, match="damaged"):
        io.load(path)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_files_of_plain_torch_load(tmp_path, has_checksums):
    with config.patch("save.compute_crc32", has_checksums):
        torch.save(STATE, tmp_path / "state.pt")
    assert_loads(tmp_path / "state.pt")


def test_the_format_from_before_1_6_loads_or_the_remedy_converts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "it's old.pth"
    torch.save(STATE, path, _use_new_zipfile_serialization=False)
    if torch.__version__ >= "2.16":
        with pytest.raises(InputError, match=r"the format from before PyTorch 1\.6") as caught:
            io.load(path)
        exec(str(caught.value).splitlines()[-1].strip())
        path = tmp_path / "converted.pt"
    assert_loads(path)


def test_safetensors_load(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": STATE["weight"]}, path)
    assert weights.read(Group(), path, averaged=False).model["weight"].equal(STATE["weight"])
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        weights.read(Group(), path, averaged=False)
