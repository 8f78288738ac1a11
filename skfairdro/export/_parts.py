"""A model opened for export: the estimator that decides, its incumbent, and the columns they read.

The verifier reads each estimator, and ``ColumnPaths`` the steps before it.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline

from skfairdro._data.containers import as_table, column_names
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.incumbent import visible_rows
from skfairdro._models.net import FittedNet
from skfairdro._models.paths import ColumnPaths, Paths
from skfairdro._models.stack import ModelStack, NestedModel, Smoothing, overridden
from skfairdro._utils.types import LibraryModel
from skfairdro._verify import Ensemble, OpenedModel, StagedModel, Uncertifiable, read_model

ROUNDING = 1e-12  # a forest's shares that are closer than this were equal but for their sums

Given = Callable[[Any], Any]


def refuse(model: object, cause: str) -> NoReturn:
    raise TypeError(f"{type(model).__name__} cannot be exported. {cause}")


@dataclass(frozen=True, eq=False)
class Part:
    """An estimator inside the exported model, with its steps. ``given`` makes their rows.

    Of two classes it gives the second where its logit is above ``cut``.
    """

    opened: OpenedModel
    given: Given
    reading: FittedNet | Ensemble | StagedModel
    cut: float
    smoothing: Smoothing | None = None
    incumbent: "Part | None" = None

    def receive(self, X: Any) -> Any:
        """Raw rows as the estimator gets them."""
        return self.opened.received(self.given(X))

    @property
    def single(self) -> bool:
        """Whether it or its incumbent computes in float32."""
        coarse = isinstance(self.reading, Ensemble) and self.reading.link.eps > np.finfo(float).eps
        return bool(coarse or self.opened.single or (self.incumbent and self.incumbent.single))


@dataclass
class Reader(ColumnPaths):
    """Opens a model on some raw ``rows``, and notes each raw column that it reads, by position.

    ``levels`` has all that its encoders know, ours first, or None for a column that none gets.
    ``typed`` has the first encoder of ours that gets a column, and the column's index in its
    ``Seen``. In the columns ``nones``, scikit-learn knows a missing value as None, and not NaN.
    """

    rows: Any = None
    levels: dict[int, list[Any] | None] = field(default_factory=dict)
    typed: dict[int, tuple[ColumnEncoder, int]] = field(default_factory=dict)
    nones: set[int] = field(default_factory=set)

    def open(self, model: object, regression: bool) -> Part:
        stack, paths = ModelStack.of(model), {j: (j, 1.0) for j in range(self.rows.shape[1])}
        outer = stack.outer.info
        # A wrapper has an encoder of its own, by which it may refuse rows.
        if outer.encoder and not stack.outer.steps and outer.handle_unknown == "error":
            self._encoder(model, outer.encoder, self.rows, paths)
        return self._part(model, lambda X: X, paths, regression, "probability")

    def _part(
        self, model: Any, given: Given, entering: Paths, regression: bool, response: str
    ) -> Part:
        opened = OpenedModel(model, given(self.rows), regression, response)
        decider = opened.decider
        if decider.doubt:
            refuse(model, decider.doubt)
        paths = self._chain(decider.steps, entering, column_names(as_table(opened.X)))
        if (net := decider.info.net) is not None:
            self._encoder(decider.model, net.encoder, opened.sample, paths)
            part = Part(opened, given, net, net.cut, decider.info.smoothing)
            return part if net.incumbent is None else self._corrected(part, net, paths)
        if decider.info.smoothing is not None:
            raise _vote_refused(decider.info.inner)
        if threshold := _threshold(decider):
            stepped = make_pipeline(*decider.steps, threshold[0])
            inner = self._part(stepped, given, entering, regression, response)
            return replace(inner, cut=threshold[1])
        try:
            reading = read_model(opened, [])
        except Uncertifiable as error:
            refuse(decider.model, f"to_onnx needs a model that the verifier reads, and {error}")
        self.levels |= {j: self.levels.get(j) for j, _ in paths.values()}
        for k, levels in reading.levels.items() if isinstance(reading, Ensemble) else ():
            if levels is None:
                refuse(decider.model, "It does not keep the categories of its fit: upgrade it.")
            self._know(decider.model, paths.get(k), levels)
        return Part(opened, given, reading, opened.cut)

    def _corrected(self, part: Part, net: FittedNet, paths: Paths) -> Part:
        incumbent = net.incumbent
        assert incumbent is not None
        if part.smoothing is not None:
            raise _vote_refused(incumbent.estimator)

        def given(X: Any) -> Any:
            return incumbent.as_read(
                visible_rows(part.receive(X), net.encoder, incumbent.estimator)
            )

        visible = net.encoder.visible(as_table(part.opened.sample))
        paths = {k: paths[j] for k, j in enumerate(visible) if j in paths}
        response = "margin" if incumbent.method == "decision_function" else "probability"
        inner = self._part(incumbent.estimator, given, paths, not net.n_classes, response)
        return replace(part, incumbent=inner)

    def _encoder(self, model: object, encoder: ColumnEncoder, rows: Any, paths: Paths) -> None:
        where = encoder.locate(as_table(rows))
        for index, j in enumerate(encoder.numeric + encoder.categorical):
            if (path := paths.get(where[j])) is None:
                continue
            self.levels.setdefault(path[0])
            if encoder.respells:
                self.typed.setdefault(path[0], (encoder, index))
            if (at := index - len(encoder.numeric)) >= 0:
                self._know(model, path, [*encoder.levels[at], *encoder.seen.rare[at]])

    def _know(self, model: object, path: tuple[int, float] | None, levels: Iterable[Any]) -> None:
        """Note the levels that ``model`` tells apart. Without a path, an encoder has made them."""
        if path is None:
            return
        if path[1] != 1:
            name = column_names(as_table(self.rows))[path[0]]
            refuse(model, f"It reads column {name!r} as categories after a step has scaled it.")
        present = (v.item() if isinstance(v, np.generic) else v for v in levels if not pd.isna(v))
        self.levels[path[0]] = list(dict.fromkeys([*(self.levels.get(path[0]) or ()), *present]))

    def _step(self, step: LibraryModel, paths: Paths, names: list[Hashable] | None) -> Paths:
        result = super()._step(step, paths, names)
        if self.mixed or any(isinstance(entry, str) for entry in self._log):
            refuse(
                step,
                overridden(step)
                or "The steps that can be are SimpleImputer, the four affine scalers without clip, "
                "OneHotEncoder, OrdinalEncoder, TargetEncoder and ColumnTransformer. Replace it, "
                "or apply it before the model, and so before the file.",
            )
        for k, levels in enumerate(getattr(step, "categories_", ())):
            self._know(step, paths.get(k), pd.Series(levels, dtype=levels.dtype))
            if k in paths:
                blanks = {v is None for v in levels.tolist() if pd.isna(v)}
                self._blanks(step, paths[k][0], blanks)
        if getattr(step, "add_indicator", False):  # also of a column that it drops
            self.levels |= {j: self.levels.get(j) for j, _ in paths.values()}
        if hasattr(step, "scale_"):  # even a slope of 1 may shift the values
            return {k: (j, np.nan) for k, (j, _) in result.items()}
        return result

    def _blanks(self, step: LibraryModel, position: int, as_none: set[bool]) -> None:
        if len(as_none) > 1:
            name = column_names(as_table(self.rows))[position]
            refuse(
                step,
                f"It tells None from NaN in column {name!r}, and the file has one missing value. "
                "Write them in one way, and fit again.",
            )
        if True in as_none:
            self.nones.add(position)


def _vote_refused(base: object) -> TypeError:
    return TypeError(
        f"A SmoothedClassifier around {type(base).__name__} cannot be exported: its vote needs "
        "a built-in net, or a torch module passed as module, that decides alone."
    )


def _threshold(decider: NestedModel) -> tuple[LibraryModel, float] | None:
    """The classifier inside one that only moves its cut-off on probabilities, and that logit."""
    model = decider.model
    if type(model) not in (FixedThresholdClassifier, TunedThresholdClassifierCV):
        return None
    if model.response_method == "decision_function" or not hasattr(model, "predict_proba"):
        return None
    threshold: Any = getattr(model, "best_threshold_", getattr(model, "threshold", None))
    cut = logit(0.5 if threshold == "auto" else float(threshold)) - 4 * ROUNDING  # it takes ties
    scorer = getattr(getattr(model, "_curve_scorer", None), "_kwargs", {})
    positive = getattr(model, "pos_label", scorer.get("pos_label"))
    inner = getattr(model, "estimator_", model.estimator)
    return inner, float(-cut if positive == model.classes_[0] else cut)
