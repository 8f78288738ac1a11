"""Sums of trees as one ``TreeEnsemble``, whose tests are carried back to the raw columns.

A threshold becomes the last raw value that the real steps and casts send to its lower side, and
a test of a column's levels becomes the set of those that go one way. So no rounding differs.
"""

import numpy as np

from skfairdro._data.columns import round_down
from skfairdro._utils.types import Floats, Indices
from skfairdro._verify import Crossings, Ensemble, Nodes
from skfairdro.export._features import Inputs, Lines, Probed, Table
from skfairdro.export._graph import ML_DOMAIN, Value
from skfairdro.export._parts import Part, refuse

_AT_MOST, _MEMBER = 0, 6  # the operator's kinds of node
_SEARCHED = 1e37  # a threshold that lies further out only parts missing cells from the rest


class RawTrees:
    """The trees of a ``part``, with each of their distinct tests as the operator has it.

    A test reads a ``column`` of the joined ``blocks``. It holds where that is at most ``cut``, or
    is among its ``members``, or is NaN if ``at_nan``. Rows then go left, or if ``swapped`` right.
    ``edges`` has the raw values on both sides of each cut, by column.
    """

    def __init__(self, inputs: Inputs, part: Part, ensemble: Ensemble, probed: Probed) -> None:
        self.inputs, self.part, self.ensemble, self.probed = inputs, part, ensemble, probed
        self.nodes = Nodes(ensemble.trees)
        self.tests = tests = self.nodes.tests
        self.feature = tests.used[tests.feature]
        self.column, self.cut = np.zeros(len(tests), np.intp), np.full(len(tests), -np.inf)
        self.swapped, self.at_nan = np.zeros((2, len(tests)), bool)
        self.members: dict[int, Indices] = {}
        self.edges: dict[int, Floats] = {}
        self.blocks: list[Value] = []
        self.width = 0
        features = probed.features()
        lines, coded = features.lines, np.unique(self.feature[tests.group >= 0])
        plain = np.isin(lines.features, np.setdiff1d(tests.used, coded))
        if plain.any():
            self._thresholds(lines.take(plain))
        for table in features.tables:
            self._sets(table)
        for at in np.flatnonzero(np.isin(lines.features, coded)):
            self._integer_codes(lines.take(at))

    def _thresholds(self, lines: Lines) -> None:
        graph, blank = self.inputs.graph, self.ensemble.blank
        mine = np.flatnonzero(np.isin(self.feature, lines.features))
        order = np.argsort(lines.features)
        line = order[lines.features[order].searchsorted(self.feature[mine])]
        self.cut[mine] = cut = self._cuts(lines, line, self.tests.threshold[mine])
        self.column[mine], self.swapped[mine] = line, lines.slope[line] < 0
        self.at_nan[mine] = self.tests.missing_left[mine] != self.swapped[mine]
        values = x = self.inputs.numbers(lines.columns)
        if blank is not None:
            every = np.arange(len(lines.features))
            ends = np.nextafter(blank[0], -np.inf), blank[1]
            low, high = np.sort(
                [self._cuts(lines, every, np.full(len(every), end)) for end in ends], axis=0
            )
            inside = round_down(high, False, self.probed.probes.width[lines.columns])
            high[~np.isnan(self.probed.at(lines.columns, lines.features, inside))] = -np.inf
            within = graph.add(
                "And", graph.add("Greater", x, low), graph.add("LessOrEqual", x, high)
            )
            values = graph.add("Where", within, np.float64(np.nan), x)
            self._note_edges(np.tile(lines.columns, 2), np.append(low, high))
        if (filled := ~np.isnan(lines.fill)).any():
            # In place of what an imputer writes, a raw value that every test treats alike.
            holds = self.tests.go_right(mine, lines.fill[line]) == self.swapped[mine]
            fill = np.where(filled, np.inf, np.nan)
            np.minimum.at(fill, line[holds & filled[line]], cut[holds & filled[line]])
            values = graph.add("Where", graph.add("IsNaN", x), fill, values)
        self._note_edges(lines.columns[line], cut)
        self.blocks.append(values)
        self.width += len(lines.features)

    @np.errstate(over="ignore", invalid="ignore")
    def _cuts(self, lines: Lines, line: Indices, thresholds: Floats) -> Floats:
        """The raw value up to which each of some lines lies on one side of its threshold."""
        features, columns, anchor, slope, level, _ = lines.take(line)
        cuts = anchor + (thresholds - level) / slope
        at = np.flatnonzero(np.abs(cuts) < _SEARCHED)
        guess, width = cuts[at], self.probed.probes.width[columns[at]]
        size = np.abs(guess) + np.abs(anchor[at])
        reach = size / 100 + 1e-30 / np.minimum(np.abs(slope[at]), 1)
        low, high = (
            round_down(guess - reach, False, width),
            -round_down(-guess - reach, False, width),
        )

        def is_before(index: Indices, values: Floats) -> np.ndarray:
            found = self.probed.on_line(columns[at[index]], features[at[index]], values)
            return (found <= thresholds[at[index]]) == (slope[at[index]] > 0)

        last = Crossings(low, high, np.zeros(len(at), bool), width, guess, size).solve(is_before)
        # Between two floats of a float32 column, the guess serves rows that come in float64.
        cuts[at] = guess.clip(round_down(last, False, width), last)
        return cuts

    def _note_edges(self, columns: Indices, cuts: Floats) -> None:
        for k in np.unique(columns).tolist():
            own, width = (
                cuts[(columns == k) & (np.abs(cuts) < _SEARCHED)],
                self.probed.probes.width[k],
            )
            sides = (
                round_down(own, False, width),
                -round_down(-np.nextafter(own, np.inf), False, width),
            )
            self.edges[k] = np.unique(np.concatenate([self.edges.get(k, []), *sides]))

    def _sets(self, table: Table, values: Value | None = None) -> None:
        if not len(mine := np.flatnonzero(np.isin(self.feature, table.features))):
            return
        features = table.rows[:, table.features.searchsorted(self.feature[mine])]
        ways = self.tests.go_right(mine, features)
        index, ways = self.inputs.codes(table.column, table.levels, ways, values)
        self.column[mine], self.swapped[mine] = self.width, 2 * ways.sum(axis=0) < len(ways)
        for test, holds in zip(mine.tolist(), (ways == self.swapped[mine]).T, strict=True):
            if holds.any():  # or else no code is at most the cut
                self.members[test] = np.flatnonzero(holds)
        graph = self.inputs.graph
        self.blocks.append(graph.add("Unsqueeze", graph.cast(index, np.float64), [1]))
        self.width += 1

    def _integer_codes(self, line: Lines) -> None:
        """A column of numbers, whose integer parts the trees read as levels."""
        graph, feature, k = self.inputs.graph, int(line.features), int(line.columns)
        if (line.anchor, line.slope, line.level) != (0, 1, 0):
            name = self.inputs.columns[k].name
            cause = f"It reads column {name!r} as categories after a step has scaled it."
            refuse(self.part.opened.decider.model, cause)
        trees = self.ensemble.trees
        sets = [s for t in trees for node, s in t.categories.items() if t.feature[node] == feature]
        levels = np.unique(np.concatenate(sets)).astype(np.float64)
        x = graph.columns(self.inputs.numbers([k]), 0)
        whole = graph.add("Mul", graph.add("Sign", x), graph.add("Floor", graph.add("Abs", x)))
        rows = np.append([-1, line.fill], levels)[:, None]
        self._sets(Table(k, np.array([feature]), levels.tolist(), rows), whole)
        self.edges[k] = np.append(self.edges.get(k, []), levels)

    def sums(self) -> Value:
        """A column for each of the ensemble's sums."""
        graph, nodes, offset = self.inputs.graph, self.nodes, self.ensemble.offset
        channel = np.array([tree.channel for tree in self.ensemble.trees])[nodes.tree[nodes.leaves]]
        inner, is_leaf = np.flatnonzero(nodes.test >= 0), nodes.test < 0
        stumps = np.isin(nodes.leaves, nodes.roots)  # which the operator has no form for
        offset = offset + np.bincount(channel[stumps], nodes.values[stumps], len(offset))
        if not len(inner):
            index, _ = self.inputs.codes(0, [], np.zeros(2))
            return graph.add("Gather", offset[None], index)
        number, test = np.zeros(len(nodes.test), np.intp), nodes.test[inner]
        number[inner], number[nodes.leaves] = np.arange(len(inner)), np.arange(len(nodes.leaves))
        holds = nodes.children[inner, self.swapped[test].astype(np.intp)]
        fails = nodes.children[inner, 1 - self.swapped[test]]
        coded = np.isin(test, list(self.members))
        sets = [np.append(self.members[each], np.nan) for each in test[coded].tolist()]
        graph.native.opset_imports[ML_DOMAIN] = 5
        sums = graph.add(
            "TreeEnsemble",
            graph.add("Concat", *self.blocks, axis=1),
            domain=ML_DOMAIN,
            n_targets=len(offset),
            tree_roots=number[nodes.roots[~is_leaf[nodes.roots]]].tolist(),
            nodes_featureids=self.column[test].tolist(),
            nodes_modes=graph.tensor(np.where(coded, _MEMBER, _AT_MOST).astype(np.uint8)),
            nodes_splits=graph.tensor(self.cut[test]),
            nodes_missing_value_tracks_true=self.at_nan[test].astype(int).tolist(),
            nodes_truenodeids=number[holds].tolist(),
            nodes_trueleafs=is_leaf[holds].astype(int).tolist(),
            nodes_falsenodeids=number[fails].tolist(),
            nodes_falseleafs=is_leaf[fails].astype(int).tolist(),
            leaf_targetids=channel.tolist(),
            leaf_weights=graph.tensor(nodes.values),
            **({"membership_values": graph.tensor(np.concatenate(sets))} if sets else {}),
        )
        return graph.add("Add", sums, offset)
