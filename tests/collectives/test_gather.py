import collections
import dataclasses
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_sequence

import trainkit
from tests.ranks import on_ranks
from trainkit import InputError, gather, world

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    pair: Pair
    names: list


def rank_and_size():
    return trainkit.init().rank, trainkit.init().size


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout)
        assert torch.equal(actual.to_dense(), expected.to_dense())
    elif isinstance(expected, np.ndarray):
        assert actual.dtype.newbyteorder("=") == expected.dtype.newbyteorder("=")
        assert np.array_equal(actual, expected)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for a, b in zip(actual, expected):
            assert_same(a, b)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == expected


@on_ranks(2)
def test_unequal_and_missing_rows():
    rank, _ = rank_and_size()
    rows = torch.arange(16, dtype=torch.int16).view(8, 2)
    assert_same(gather(rows[:3] if rank == 0 else rows[3:]), rows)
    for nothing in (rows[:0], torch.empty(0), [], {}, None):
        for empty_rank in (0, 1):
            assert_same(gather(nothing if rank == empty_rank else rows), rows)
            assert_same(gather(nothing if rank == empty_rank else {"a": rows}), {"a": rows})
    assert_same(gather(rows[:0] if rank else None), rows[:0])
    assert_same(
        gather({"a": [rank], "none": None} | ({"b": rows} if rank else {})), {"a": [0, 1], "none": None, "b": rows}
    )
    assert gather(None) is None


@on_ranks(2)
def test_single_values_become_one_entry_per_rank():
    rank, _ = rank_and_size()
    joined = gather({"loss": torch.tensor(rank + 0.5), "step": 0, "example": "something", "array": np.array(rank)})
    expected = {"loss": torch.tensor([0.5, 1.5]), "step": [0, 0], "example": ["something"] * 2, "array": np.arange(2)}
    assert_same(joined, expected)


@on_ranks(2)
def test_structures_keep_their_types():
    rank, _ = rank_and_size()
    local = collections.namedtuple("local", "x")
    mine = {"box": Box(Pair(torch.tensor([rank]), [str(rank)]), ["a"] * rank), "local": local([rank])}
    assert_same(gather(mine), {"box": Box(Pair(torch.arange(2), ["0", "1"]), ["a"]), "local": local([0, 1])})
    assert_same(gather(mine["box"] if rank else None), Box(Pair(torch.tensor([1]), ["1"]), ["a"]))
    assert gather(collections.defaultdict(list, a=[rank])).default_factory is list


@on_ranks(2)
def test_later_dimensions_need_pad():
    rank, _ = rank_and_size()
    maps = torch.ones(1 + rank, 8, 8 + 4 * rank)
    with pytest.raises(InputError, match=r"(?s)tree\['maps'\].*rank 0  \(1, 8, 8\).*rank 1  \(2, 8, 12\).*pad="):
        gather({"maps": maps})
    expected = torch.ones(3, 8, 12)
    expected[0, :, 8:] = 0
    assert_same(gather({"maps": maps, "array": maps.numpy()}, pad=0), {"maps": expected, "array": expected.numpy()})


DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.int64,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.complex64,
]


def random_tree(rng, rows, depth=0):
    kind = rng.choice(
        ["dict", "tuple", "box"] * (depth < 3) + ["tensor", "tensor", "array", "list", "sparse"] * (depth > 0)
    )
    if kind == "dict":
        return {f"key{k}": random_tree(rng, rows, depth + 1) for k in range(rng.randint(1, 3))}
    if kind == "tuple":
        return tuple(random_tree(rng, rows, depth + 1) for _ in range(2))
    if kind == "box":
        return Box(Pair(random_tree(rng, rows, depth + 1), None), [f"é{k}" for k in range(rows)])
    if kind == "list":
        return [
            {"boxes": torch.randn(rng.choice([0, 3, 5000]), 4), "id": k, "score": torch.tensor(k)} for k in range(rows)
        ]
    values = torch.randn(rows, *rng.choice([(), (1,), (3,), (2, 3, 4), (3, 40, 50)])) * 5
    if kind == "sparse":
        return values.relu().to_sparse()
    if kind == "array":
        return values.abs().numpy().astype(rng.choice(["f2", ">f4", "u2", "i8", "?", "U8"]))
    return values.to(rng.choice(DTYPES))


def relayout(rng, value):
    if isinstance(value, np.ndarray):
        return rng.choice([value, np.asfortranarray(value), value[::-1].copy()[::-1]])
    options = [value, torch.stack([value, value], -1)[..., 0], value.conj().clone().conj()]
    return rng.choice(options + ([value.contiguous(memory_format=torch.channels_last)] if value.dim() == 4 else []))


def take(rng, node, rows):
    if isinstance(node, dict):
        return {key: take(rng, value, rows) for key, value in node.items()}
    if isinstance(node, Box):
        return Box(Pair(take(rng, node.pair.left, rows), None), take(rng, node.names, rows))
    if isinstance(node, tuple):
        return tuple(take(rng, value, rows) for value in node)
    if isinstance(node, list):
        return [node[row] for row in rows]
    if isinstance(node, torch.Tensor) and node.is_sparse:
        return node.to_dense()[rows].to_sparse()
    return relayout(rng, node[rows])


@on_ranks(1, 2, 3)
def test_random_trees_come_back_whole():
    rank, size = rank_and_size()
    for seed in range(120):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        rows = rng.randint(1, 9)
        whole, order = random_tree(rng, rows), list(range(rows))
        indexed, dst = rng.random() < 0.5, rng.choice([None, None, size - 1])
        if indexed:
            rng.shuffle(order)
        cuts = [0, *sorted(rng.randint(0, rows) for _ in range(size - 1)), rows]
        mine = order[cuts[rank] : cuts[rank + 1]]
        joined = gather(take(rng, whole, mine), index=mine if indexed else None, dst=dst)
        assert_same(joined, whole if dst in (None, rank) else None)


def loop():
    looped = {}
    looped["self"] = looped
    return looped


def deep():
    node = torch.ones(1)
    for _ in range(100):
        node = {"in": node}
    return node


BAD = {
    "dtype": (
        lambda: {"x": torch.ones(1, dtype=torch.int32)},
        r"(?s)tree\['x'\] has different dtypes.*rank 1 +torch.int32",
    ),
    "lambda": (lambda: {"x": torch.ones(1), "f": lambda: 0}, r"rank 1: tree\['f'\] can't be pickled"),
    "lambda in a list": (lambda: {"y": [1, lambda: 0]}, r"rank 1: tree\['y'\]\[1\] can't be pickled"),
    "structure": (lambda: {"x": [1.0]}, r"(?s)tree\['x'\] is of different kinds.*rank 1 +list"),
    "cycle": (loop, r"rank 1: tree\['self'\] contains itself"),
    "depth": (deep, "rank 1: .* more than 64 levels"),
    "strings": (lambda: {"t": ("a", "b")}, r"rank 1: tree\['t'\] is a tuple of strings.*list.*in place of torch's"),
}


@pytest.mark.parametrize("case", BAD)
@on_ranks(3)
def test_bad_input_on_one_rank_raises_on_all_and_the_group_goes_on(case):
    rank, size = rank_and_size()
    make, message = BAD[case]
    for dst in (None, 0):
        with pytest.raises(InputError, match=message):
            gather(make() if rank == 1 else {"x": torch.ones(1)}, dst=dst)
    assert gather([rank]) == list(range(size))


@on_ranks(2)
def test_index_must_cover_every_leaf():
    rank, _ = rank_and_size()
    with pytest.raises(InputError, match=r"rank 1: tree\['x'\] has 3 rows, but index has 2"):
        gather({"x": torch.ones(2 + rank)}, index=[rank, 2 + rank])
    with pytest.raises(InputError, match=r"tree\['y'\] is missing on rank 0"):
        gather({"x": [0]} | ({"y": [0]} if rank else {}), index=[rank])
    with pytest.raises(InputError, match="index is missing on rank 0"):
        gather([0], index=[1] if rank else None)
    with pytest.raises(InputError, match="single value"):
        gather({"step": 3}, index=[rank])


@on_ranks(1, 2)
def test_results_are_the_callers_own():
    for length in (4, 100_000):
        mine = {"t": torch.zeros(length), "a": np.zeros(length), "l": [torch.zeros(length), torch.zeros(length), [0]]}
        first = [gather(mine), trainkit.broadcast(mine), *trainkit.all_gather_object(mine)]
        total = trainkit.all_reduce(mine["t"])
        for later in [gather(mine), trainkit.broadcast(mine), *trainkit.all_gather_object(mine)]:
            for value in (later["t"], later["a"], later["l"][0]):
                value += 1
            later["l"][2][0] = 1
            assert not later["l"][1].any()
        trainkit.all_reduce(mine["t"]).add_(1)
        assert not total.any()
        for kept in [mine, *first]:
            assert not (kept["t"].any() or kept["a"].any() or kept["l"][0].any() or kept["l"][2][0])


@on_ranks(3)
def test_a_small_payload_takes_one_round_and_all_ranks_count_alike():
    rank, _ = rank_and_size()
    group = world.group()

    def rounds(value):
        before = group.rounds
        gather(value)
        return group.rounds - before

    assert rounds({"loss": torch.ones(3), "name": "x"}) == 1
    assert rounds(torch.ones(1_000_000 if rank == 1 else 1)) == 2


@on_ranks(1, 2, 3)
def test_objects_and_broadcast():
    rank, size = rank_and_size()

    def value(of):
        big = torch.full((300, 300 + of), float(of)).t()
        return {"text": "x" * 20_000 * of, "big": big, "array": big.numpy(), "set": {of}, "flag": torch.tensor(of > 0)}

    assert_same(trainkit.all_gather_object(value(rank)), [value(other) for other in range(size)])
    assert_same(trainkit.broadcast(value(rank), src=size - 1), value(size - 1))
    assert_same(trainkit.broadcast(torch.nn.Linear(2, 2).requires_grad_(False)).weight.shape, torch.Size([2, 2]))
    with pytest.raises(InputError, match=rf"rank {size - 1}: obj\['f'\] can't be pickled"):
        trainkit.all_gather_object({"f": (lambda: 0) if rank == size - 1 else 0})
    with pytest.raises(InputError, match="src must be a rank"):
        trainkit.broadcast(0, src=size)


@on_ranks(3)
def test_main_first(tmp_path):
    rank, _ = rank_and_size()
    with trainkit.main_first():
        assert (tmp_path / "cache").exists() == (rank > 0)
        (tmp_path / "cache").touch()
    with pytest.raises(OSError if rank == 0 else RuntimeError, match="no network"), trainkit.main_first():
        raise OSError("no network")
    trainkit.barrier()


def test_a_plain_process_needs_no_init():
    assert_same(gather({"x": torch.ones(2), "n": 3}), {"x": torch.ones(2), "n": [3]})
    assert trainkit.all_gather_object("a") == ["a"]
    assert trainkit.Mean(torch.tensor(6.0), 4).reduce() == 1.5


class Attributes(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


class Holder(collections.abc.MutableMapping):
    def __init__(self, **values):
        self.held = values

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


@on_ranks(2)
def test_mappings_of_the_users_own():
    rank, _ = rank_and_size()
    attributes, holder = Attributes(x=[rank]), Holder(x=[rank])
    assert gather(attributes).x == gather(holder)["x"] == [0, 1]
    assert attributes.x == holder["x"] == [rank]


@on_ranks(2)
def test_a_pad_that_the_dtype_cannot_hold_and_parameters_in_a_list():
    rank, _ = rank_and_size()
    with pytest.raises(InputError, match=r"pad=-100 isn't a value of tree\['mask'\]"):
        gather({"mask": torch.ones(1, 1 + rank, dtype=torch.bool)}, pad=-100, dst=0)
    parameter = torch.nn.Parameter(torch.ones(1))
    sum(gather([parameter])).backward()
    assert parameter.grad == 2


@on_ranks(2, 3)
def test_packed_sequences_join_as_one_process_would_pack_them():
    rank, size = rank_and_size()
    torch.manual_seed(0)
    sequences = [torch.randn(length, 2, requires_grad=True) for length in (2, 1, 4, 2, 1, 3)]
    mine = sequences[2 * rank : 2 * rank + 2]
    joined = gather({"packed": pack_sequence(mine, enforce_sorted=False)})["packed"]
    torch.testing.assert_close(joined, pack_sequence(sequences[: 2 * size], enforce_sorted=False))
    joined.data.square().sum().backward()
    torch.testing.assert_close(mine[0].grad, 2 * size * mine[0].detach())


@on_ranks(2)
def test_collectives_that_cross_between_threads_are_refused():
    rank, _ = rank_and_size()
    outcomes, go = {}, {name: threading.Event() for name in "ab"}

    def work(name):
        go[name].wait()
        try:
            outcomes[name] = trainkit.all_gather_object(name)
        except trainkit.RankMismatch as error:
            outcomes[name] = str(error)

    threads = {name: threading.Thread(target=work, args=name, name=name) for name in "ab"}
    for thread in threads.values():
        thread.start()
    first, second = "ba" if rank else "ab"
    go[first].set()
    threads[first].join()
    assert "different threads" in outcomes[first] and "from one thread" in outcomes[first]

    alone = threading.Thread(target=work, args=first, name=f"numbered differently on rank {rank}")
    alone.start()
    alone.join()
    assert outcomes[first] == ["a", "b"]

    if rank == 0:  # and one that begins while another is under way
        go[second].set()
        while world.group().waiting_in is None:
            time.sleep(0.01)
        with pytest.raises(InputError, match="another thread is in a collective"):
            trainkit.barrier()
    torch.distributed.barrier()
    go[second].set()
    threads[second].join()


@on_ranks(2)
def test_rows_are_copied_as_bits():
    rank = trainkit.init().rank
    whole = torch.arange(12, dtype=torch.uint8).view(4, 3)
    own = whole[2 * rank : 2 * rank + 2]
    assert torch.equal(trainkit.gather(own.view(torch.uint4)).view(torch.uint8), whole)  # torch can't copy this dtype
    with forward_ad.dual_level():  # a tangent of this rank's rows alone would be wrong
        joined = trainkit.gather(forward_ad.make_dual(own.float(), own.float()))
        assert forward_ad.unpack_dual(joined).tangent is None
