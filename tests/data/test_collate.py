import collections

import numpy as np
import pytest
import torch

from trainkit import InputError, collate, graph_collate, minibatch_collate, sparse_collate

Point = collections.namedtuple("Point", "x y")


def test_collate_stacks_numbers_and_lists_the_rest():
    samples = [
        {"p": Point(np.full(2, k), k + 0.5), "name": f"n{k}", "pair": (torch.tensor(k), True), "tags": ["a"] * k}
        for k in range(2)
    ]
    batch = collate(samples)
    assert (batch.pop("name"), batch.pop("tags"), type(batch["p"])) == (["n0", "n1"], [[], ["a"]], Point)
    expected = {
        "p": Point(torch.tensor([[0, 0], [1, 1]]), torch.tensor([0.5, 1.5])),
        "pair": (torch.arange(2), torch.ones(2).bool()),
    }
    torch.testing.assert_close(batch, expected)


def test_rules():
    samples = [
        {"t": {"a": torch.ones(n, 3 - n)}, "b": torch.ones(n), "c": torch.ones(n), "ids": [7] * (n - 1)} for n in (1, 2)
    ]
    batch = collate(samples, {"t.a": "pad", "b": "cat", "c": "list", "ids": "pad"})
    assert batch["t"]["a"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert batch["b"].shape == (3,) and [len(c) for c in batch["c"]] == [1, 2]
    torch.testing.assert_close(batch["ids"], torch.tensor([[0], [7]]))
    with pytest.raises(InputError, match=r"'t.a' has shape \(1, 2\) in sample 0.*pad.*list.*cat"):
        collate(samples)
    with pytest.raises(InputError, match=r"no field 'idz'.*Did you mean ids"):
        collate([{"ids": 1}], {"idz": "pad"})
    with pytest.raises(InputError, match="in sample 1"):
        collate([{"a": 1}, {"b": 1}])


def test_sparse_layout():
    samples = [
        (np.array([[-0.5, 0.5, 1.9]]), np.ones((1, 2), "f4"), np.array([3])),
        (np.zeros((0, 3)), np.ones((0, 2), "f4"), np.array([])),
        (np.array([[6277570.75, 2, 3]] * 2), np.ones((2, 2), "f4"), np.array([4, 5])),
    ]
    coords, feats, labels = sparse_collate(samples)
    torch.testing.assert_close(coords, torch.tensor([[0, -1, 0, 1], *[[2, 6277570, 2, 3]] * 2], dtype=torch.int32))
    torch.testing.assert_close((feats, labels), (torch.ones(3, 2), torch.tensor([3, 4, 5])))
    as_dicts = sparse_collate([{"coords": c, "feats": f, "labels": 1, "name": "x"} for c, f, _ in samples])
    assert (
        torch.equal(as_dicts["coords"], coords)
        and as_dicts["labels"].tolist() == [1] * 3
        and as_dicts["name"] == ["x"] * 3
    )
    assert sparse_collate(samples[1:2])[0].shape == (0, 4)
    assert [part[0][:, 0].tolist() for part in minibatch_collate(samples, 2)] == [[0], [0, 0]]
    assert len(minibatch_collate(samples, 5)) == 3


def test_a_sparse_sample_of_unequal_lengths_is_named_though_the_totals_agree():
    samples = [(torch.zeros(points, 3), torch.zeros(feats, 1)) for points, feats in ((1, 1), (2, 3), (3, 2))]
    with pytest.raises(InputError, match="sample 1 of the batch has 2 coords, but 3 feats"):
        sparse_collate(samples)


def test_graphs_shift_only_what_is_named():
    edges = [torch.tensor([[0], [1]]), torch.empty(0), torch.tensor([[1], [0]])]
    samples = [{"x": torch.ones(2, 1), "edge_index": edge, "class_index": torch.tensor([1])} for edge in edges]
    batch = graph_collate(samples, offset="edge_index")
    torch.testing.assert_close(batch["edge_index"], torch.tensor([[0, 5], [1, 4]]))
    assert batch["class_index"].tolist() == [1, 1, 1] and batch["ptr"].tolist() == [0, 2, 4, 6]
    assert graph_collate(samples[1:2])["edge_index"].shape == (2, 0)
    with pytest.raises(InputError, match="sample 0 of the batch has 2 nodes, but its edge_index names node 2"):
        graph_collate([samples[0] | {"edge_index": edges[0] + 1}, samples[2]])


@pytest.mark.slow
@pytest.mark.usefixtures("torch_geometric")
def test_graphs_equal_pytorch_geometric(data):
    from torch_geometric.data import Batch, Data
    from torch_geometric.io import read_tu_data

    whole, slices, _ = read_tu_data(str(data / "PROTEINS_full"), "PROTEINS_full")
    cuts = {key: [slice(*slices[key][k : k + 2]) for k in range(0, 1113, 7)] for key in ("x", "edge_index", "y")}
    samples = [
        {"x": whole.x[x], "edge_index": whole.edge_index[:, e], "y": whole.y[y]} for x, e, y in zip(*cuts.values())
    ]
    theirs = Batch.from_data_list([Data(**sample) for sample in samples])
    torch.testing.assert_close(graph_collate(samples), theirs.to_dict(), rtol=0, atol=0)

    from trainkit_recipes.graph.data import read

    for sample, record in zip(samples, read(data / "PROTEINS_full").train[::7], strict=True):  # the reader too
        assert sorted(record.data.edges.T.tolist()) == sorted(sample["edge_index"].T.tolist())
        assert record.data.kinds.tolist() == sample["x"].argmax(1).tolist()


def test_samples_that_lack_boxes_or_labels():
    assert collate([{"b": []}, {"b": [[1.0, 2.0]]}], {"b": "pad"})["b"].tolist() == [[[0, 0]], [[1, 2]]]
    assert sparse_collate([(torch.zeros(1, 3), torch.ones(1, 1), None)])[2] == [None]


@pytest.mark.parametrize("sample", [[torch.ones(3), 1], [np.ones(2), np.zeros(2)], [{"x": torch.ones(1)}, 2]])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_list_of_fields_is_collated_as_torch_does(sample, count):
    torch.testing.assert_close(collate([sample] * count), torch.utils.data.default_collate([sample] * count))


def test_other_lists_stay_lists_whatever_their_lengths():
    assert [field.tolist() for field in collate([[0.5, 1.0], [2.0, 3.0]])] == [[0.5, 2], [1, 3]]
    assert collate([[0.5, 1.0], [2.0]]) == [[0.5, 1.0], [2.0]]
    for samples in ([[1, 2], [3, 4]], [[1, 2], [3], []], [["a", "b"]], [[{"role": "user"}] * 2] * 2):
        assert collate(samples) == samples
    views = [torch.ones(1)] * 2
    assert collate([{"views": views}] * 3)["views"] == [views] * 3
    assert sparse_collate([(torch.zeros(1, 3), torch.ones(1, 1), 0, views)] * 3)[3] == [views] * 3
    assert collate([[torch.ones(n), n] for n in (1, 2)], {0: "pad"})[0].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(InputError, match=r"list of 2 fields.*sample 1 isn't.*put it in a dict"):
        collate([views, views[:1]])


@pytest.mark.slow
@pytest.mark.usefixtures("torch_geometric")
def test_graphs_shift_what_pytorch_geometric_shifts():
    from torch_geometric.data import Batch, Data

    edges = torch.tensor([[0, 1], [1, 2]])
    numbers = {"root_index": torch.tensor([1]), "centre_index": 2, "leaf_index": torch.tensor(0)}
    others = {"edge_label_index": edges, "face": torch.arange(3)[:, None], "part_batch": torch.tensor([0, 1, 1])}
    graphs = [{"x": torch.ones(nodes, 1), "edge_index": edges} | numbers | others for nodes in (3, 4, 5)]
    theirs = Batch.from_data_list([Data(**graph) for graph in graphs])
    torch.testing.assert_close(graph_collate(graphs), theirs.to_dict())
    assert graph_collate([graph | {"index": 0.5} for graph in graphs])["index"].tolist() == [0.5] * 3
    with pytest.raises(InputError, match=r"its index names node 17.*`offset`"):
        graph_collate([graph | {"index": 17} for graph in graphs])


@pytest.mark.parametrize(
    "values",
    [[1, 2], [0.1, 0.7], [1, 2.5], [True, False], [2**62, -1], [np.float32(1), np.float32(2)], [1j, 2j]],
    ids=str,
)
def test_numbers_become_what_torch_makes_of_them(values):
    joined, expected = collate([{"n": value} for value in values])["n"], torch.tensor(values)
    assert joined.dtype == expected.dtype and joined.equal(expected)


def test_arrays_of_any_layout_are_copied():
    base = np.arange(12.0).reshape(3, 4)
    frozen, record = base[0].copy(), np.zeros(4, [("flag", "u1"), ("value", "f8")])
    frozen.flags.writeable = False
    for other in (base[1], base[0, ::-1], frozen, base[2].astype(">f8"), base[2].astype(np.float32), record["value"]):
        for rule in ({}, {"": "pad"}, {"": "cat"}):
            joined = collate([base[0], other], rule)
            assert joined.flatten().tolist() == [*base[0], *other] and not np.shares_memory(joined.numpy(), base)


def test_padding_fills_every_dimension_and_keeps_fractions_and_gradients():
    whole, fractions = torch.ones(1, 3, 2, dtype=torch.int64), torch.full((2, 1, 4), 0.5, requires_grad=True)
    expected = torch.zeros(2, 2, 3, 4)
    expected[0, :1, :3, :2], expected[1, :2, :1, :4] = 1, 0.5
    joined = collate([{"x": whole}, {"x": fractions}], {"x": "pad"})["x"]
    joined.sum().backward()
    assert joined.equal(expected) and fractions.grad.eq(1).all()


def test_fields_that_differ_are_named_though_their_number_agrees():
    with pytest.raises(InputError, match=r"\['a', 'b'\] in sample 0, but \['a'\] in sample 1"):
        collate([{"a": 1, "b": 2}, {"a": 1}, {"a": 1, "b": 2, "c": 3}])
    with pytest.raises(InputError, match=r"\[0, 1\] in sample 0, but \[0, 1, 2\] in sample 1"):
        collate([(1, 2), (1, 2, 3), (1,)])


@pytest.mark.parametrize("seed", range(4))
def test_clouds_of_any_sizes_are_floored_and_numbered_and_left_as_they_were(seed):
    random = np.random.default_rng(seed)
    clouds = [random.normal(0, 50, (size, 3)) for size in random.choice([0, 1, 700, 20_000, 70_000], 9)]
    expected = np.concatenate([np.insert(np.floor(cloud), 0, number, 1) for number, cloud in enumerate(clouds)])
    copies = [cloud.copy() for cloud in clouds]
    coords, _ = sparse_collate([(cloud, cloud) for cloud in clouds])
    assert coords.dtype == torch.int32 and np.array_equal(coords, expected) and all(map(np.array_equal, clouds, copies))
    for bad in (np.nan, 2.0**31, -np.inf):
        with pytest.raises(InputError, match="sample 9 of the batch needs coords"):
            sparse_collate([(cloud, cloud) for cloud in [*clouds, np.full((2, 3), bad)]])
    with pytest.raises(InputError, match="coords can't be joined"):
        sparse_collate([(cloud, cloud[:, :1]) for cloud in (np.ones((40_000, 3)), np.ones((40_000, 2)))])


def test_empty_clouds_add_nothing_before_a_large_one_and_points_need_coordinates():
    large = np.ones((40_000, 3))
    coords, _ = sparse_collate([(cloud, cloud) for cloud in (np.ones((0, 2)), np.ones((0, 3)), large)])
    assert coords.equal(torch.tensor([2, 1, 1, 1], dtype=torch.int32).expand(40_000, 4))
    with pytest.raises(InputError, match="coords can't be joined"):
        sparse_collate([(cloud, np.ones(len(cloud))) for cloud in (np.ones((2, 0)), large)])


def test_labels_may_be_one_number_for_each_cloud_but_features_may_not():
    cloud = np.ones((2, 3))
    assert sparse_collate([(cloud, cloud, 7)] * 2)[2].tolist() == [7, 7]
    with pytest.raises(InputError, match="feats can't be joined"):
        sparse_collate([(cloud, 7)] * 2)


def test_sparse_tensors_of_one_shape_need_no_padding():
    assert collate([torch.eye(2).to_sparse()] * 3, {"": "pad"}).to_dense().equal(torch.eye(2).expand(3, 2, 2))
