"""Which of many ordinary losses `train.verify` stops, in a default run on 2 ranks."""

import pytest

import trainkit
from tests.ranks import on_ranks
from tests.verify import first_losses, fresh_losses

WRONG = first_losses.WRONG | fresh_losses.WRONG
SOUND = first_losses.SOUND | fresh_losses.SOUND
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", WRONG)
@on_ranks(2)
def test_a_wrong_loss_is_stopped(tmp_path, name):
    with pytest.raises(trainkit.InputError, match="depends on how the batch is cut"):
        trainkit.fit(WRONG[name], tmp_path, batch_size=8, stop_at=1)


@pytest.mark.exhaustive(but=[f"{name}-0" for name in SOUND])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", SOUND)
@on_ranks(2)
def test_a_sound_loss_is_not(tmp_path, name, seed):
    for precision in ("fp32", "bf16"):
        trainkit.fit(SOUND[name], tmp_path / precision, batch_size=8, stop_at=1, seed=seed, precision=precision)
        trainkit.barrier()
        assert (tmp_path / precision / "model.pt").is_file()
