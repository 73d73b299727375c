"""Graphs in the TU format, or generated."""

import bisect
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkit import InputError
from trainkit_recipes import Reading, Record, by_split, find, read_text, split_of

_SEPARATORS = str.maketrans(',;"', "   ")


class Nodes(NamedTuple):
    edges: np.ndarray  # [2, edges], numbered from 0 in this graph
    kinds: np.ndarray  # [nodes]: their labels, as the file has them
    attributes: np.ndarray  # [nodes, attributes]

    def identity(self) -> tuple[np.ndarray, ...]:
        """The graph, in whatever order its edges are listed."""
        return self.edges[:, np.lexsort(self.edges)], self.kinds, self.attributes


class Table:
    """A file of numbers, with a row on each line."""

    def __init__(
        self,
        path: Path,
        columns: int | None = None,
        whole: bool = True,
        rows: int | None = None,
        first_only: bool = False,
    ) -> None:
        self.path = path
        self._text = read_text(path).translate(_SEPARATORS)
        parse = functools.partial(_parsed, columns=columns, whole=whole, first_only=first_only)
        lines = self._text.split("\n")
        values = parse(lines)
        if values is None:
            bad = bisect.bisect(range(len(lines)), False, key=lambda last: parse(lines[: last + 1]) is None)
            count = 1 if first_only else columns or len(next(filter(None, map(str.split, lines))))
            expected = f"{count} {'whole number' if whole else 'number'}{'s' * (count > 1)}"
            line = read_text(path).split("\n")[bad]
            raise InputError(f"{path}, line {bad + 1}: expected {expected}, not {line[:60]!r}.")
        if rows is not None and len(values) != rows:
            raise InputError(f"{path} has {len(values)} rows, but the graph indicator lists {rows} nodes.")
        self.values: Any = values.astype(np.int64 if whole else np.float64)

    def refuse(self, bad: np.ndarray, cause: str) -> None:
        if bad.any():
            numbers = [number for number, line in enumerate(self._text.split("\n"), 1) if line.strip()]
            raise InputError(f"{self.path}, line {numbers[int(bad.argmax())]}: {cause}.")


def _parsed(lines: list[str], columns: int | None, whole: bool, first_only: bool) -> np.ndarray | None:
    """Give None unless all lines that aren't blank have equally many numbers of that kind."""
    if not any(map(str.strip, lines)):
        return np.zeros((0, columns or 1))
    try:
        values = np.loadtxt(lines, comments=None, usecols=0 if first_only else None, ndmin=2)
    except ValueError:
        return None
    fits = (values == values.round()) & (abs(values) < 2**53) if whole else np.isfinite(values)
    return values if fits.all() and columns in (None, values.shape[1]) else None


def read(root: Path, wanted: str = "val") -> Reading:
    texts = find(root, {".txt"})
    indicators = [path for path in texts if path.name.lower().endswith("_graph_indicator.txt")]
    if not indicators:
        raise InputError(f"{root} holds no TU data set: there is no NAME_graph_indicator.txt.")
    reading = Reading([], split=wanted)
    train, val = by_split(((path, split_of(path, root)) for path in indicators), reading.dropped, wanted)
    if len(train) > 1 or len(val or ()) > 1:
        raise InputError(
            f"{root} holds several TU data sets, such as {indicators[0]} and {indicators[1]}. Point recipe.data at one."
        )
    reading.train = _graphs(train[0], texts, reading)
    if val:
        reading.val = _graphs(val[0], texts, reading)
    return _with_facts(reading)


def _graphs(indicator: Path, texts: list[Path], reading: Reading) -> list[Record]:
    stem = str(indicator)[: -len("graph_indicator.txt")]
    files = {str(path)[len(stem) : -4].lower(): path for path in texts if str(path).lower().startswith(stem.lower())}
    for needed in ("A", "graph_labels"):
        if needed.lower() not in files:
            raise InputError(f"{stem}{needed}.txt is missing.")
    owners = Table(indicator, columns=1)
    labels = Table(files["graph_labels"], columns=1).values[:, 0]
    edges = Table(files["a"], columns=2)
    owner = owners.values[:, 0] - 1  # each node's graph
    count = len(owner)
    owners.refuse(
        (owner < 0) | (owner >= len(labels)), f"graphs count from 1 to {len(labels)}, the number of graph labels"
    )
    pairs = edges.values - 1
    reading.notes.append(f"{files['a']}: {len(pairs):,} edges between {count:,} nodes")
    edges.refuse(((pairs < 0) | (pairs >= count)).any(1), f"nodes count from 1 to {count}")
    edges.refuse(owner[pairs[:, 0]] != owner[pairs[:, 1]], "the edge joins two graphs")
    kinds = np.zeros(count, np.int64)
    if "node_labels" in files:
        kinds = Table(files["node_labels"], rows=count, first_only=True).values[:, 0]
    attributes = np.zeros((count, 0))
    if "node_attributes" in files:
        attributes = Table(files["node_attributes"], whole=False, rows=count).values

    def groups(of: np.ndarray) -> list[np.ndarray]:
        return np.split(of.argsort(kind="stable"), np.bincount(of, minlength=len(labels)).cumsum()[:-1])

    records, local = [], np.zeros(count, np.int64)
    for number, (label, nodes, links) in enumerate(zip(labels.tolist(), groups(owner), groups(owner[pairs[:, 0]])), 1):
        local[nodes] = np.arange(len(nodes))
        if len(nodes):
            graph = Nodes(local[pairs[links]].T.copy(), kinds[nodes], attributes[nodes])
            records.append(Record(f"graph {number}", [str(label)], len(nodes) + len(links), graph, graph.identity()))
    reading.dropped["graphs dropped because they have no nodes"] += len(labels) - len(records)
    if not records:
        raise InputError(f"{indicator} lists no nodes.")
    return records


def _with_facts(reading: Reading) -> Reading:
    attributes = np.concatenate([record.data.attributes for record in reading.train])
    kinds = np.unique(np.concatenate([record.data.kinds for record in reading.train])).tolist()
    reading.facts = {
        "kinds": kinds,
        "mean": attributes.mean(0).tolist(),
        "std": np.where(attributes.std(0) > 0, attributes.std(0), 1).tolist(),
    }
    return reading


def generate(graphs: int = 300) -> Reading:
    """Rings, trees and ladders."""
    records = []
    for seed in range(graphs):
        random, name = np.random.RandomState(seed), ("ring", "tree", "ladder")[seed % 3]
        size = 2 * random.randint(4, 25)
        pairs = {
            "ring": [(node, (node + 1) % size) for node in range(size)],
            "tree": [(node, random.randint(node)) for node in range(1, size)],
            "ladder": [(node, node + 2) for node in range(size - 2)] + [(node, node + 1) for node in range(0, size, 2)],
        }[name]
        edges = np.array(pairs + [pair[::-1] for pair in pairs]).T.copy()
        nodes = Nodes(edges, random.randint(0, 3, size), np.zeros((size, 0)))
        records.append(Record(f"graph {seed}", [name], size + edges.shape[1], nodes, nodes.identity()))
    return _with_facts(Reading(records, notes=["These are generated graphs; recipe.data=DIR reads your own."]))
