"""The base of every estimator: from X to a trained module, and back to logits."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import joblib
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from skfairdro._data.batch import EncodedTable
from skfairdro._data.columns import as_table
from skfairdro._data.containers import check_aligned
from skfairdro._data.encoder import ColumnEncoder
from skfairdro._models.forward import is_linear, predict_logits
from skfairdro._models.modules import adopt_module, check_unchanged, resolve_device, seeded_globally
from skfairdro._models.packing import dump_state, load_state, pack
from skfairdro._models.threads import threads_for
from skfairdro._training.checkpoint import (
    Checkpoint,
    method_states,
    optimizer_state,
    restore_methods,
    restore_optimizer,
)
from skfairdro._training.extras import Host, TrainingMethod
from skfairdro._training.loop import TrainingLoop
from skfairdro._training.losses import CrossEntropy, Loss
from skfairdro._training.schedule import Schedule
from skfairdro._training.state import TrainingState
from skfairdro._utils.types import Floats
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    POSITIVE,
    Rule,
    check_parameters,
    check_sample_weight,
    instance,
    integer,
    number,
    options,
    sequence,
)
from skfairdro.networks import TabularNet
from skfairdro.networks._build import ARCHITECTURES, build_network


class NetEstimator(BaseEstimator):
    """An estimator that owns a net. Subclasses list the shared parameters in ``__init__``."""

    hidden_layer_sizes: Any
    module: Any
    categorical_features: Any
    max_epochs: int | str
    batch_size: int | str
    learning_rate: float | str
    weight_decay: float
    shrinkage: float
    callbacks: Any
    device: Any
    warm_start: bool
    checkpoint: Any
    random_state: Any
    verbose: int

    _cut = 0.0
    _n_outputs = 1
    _n_classes = 0
    _rules: ClassVar[dict[str, Rule]] = {
        "hidden_layer_sizes": sequence(integer(1)) | integer(1),
        "module": options(*ARCHITECTURES) | instance(nn.Module, "an instance of torch.nn.Module"),
        "max_epochs": options("auto") | integer(0),
        "batch_size": options("auto") | integer(1),
        "learning_rate": options("auto") | POSITIVE,
        "weight_decay": number(0),
        "shrinkage": number(0),
        "callbacks": NONE | instance((list, tuple), "a list of skorch callbacks"),
        "device": instance((str, torch.device), "a torch device or its name"),
        "warm_start": BOOLEAN,
        "checkpoint": NONE | instance((str, os.PathLike), "the path of a folder"),
        "random_state": NONE
        | integer(0)
        | instance((np.random.RandomState, np.random.Generator), "a numpy generator"),
        "verbose": BOOLEAN | integer(0),
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return dump_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(load_state(state))

    def _check_parameters(self) -> None:
        check_parameters(self._rules, vars(self))

    def _fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        sensitive_features: Any = None,
        host: Host | None = None,
    ) -> dict[str, Any]:
        """Train the net with the host's methods. Returns the fairness of the host's predictions."""
        with self._fitting(resume=self.warm_start):
            X, y, weight = self._read(X, y, sample_weight)
            table = self._start(X)
            self._train(table, y, weight, host.methods(self) if host else [])
        return {}

    @contextmanager
    def _fitting(self, resume: bool) -> Iterator[None]:
        """Forget an earlier fit unless ``resume``. If this one fails, leave all as it was."""
        self._check_parameters()
        before = dict(vars(self))
        if not resume:
            for name in before:
                if name in ("_cut", "_carried") or (name.endswith("_") and name[0] != "_"):
                    delattr(self, name)
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, NDArray[Any], NDArray[Any]]:
        """Check what ``fit`` received: X as a table, the encoded targets, the sample weights."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = as_table(X)
        if not hasattr(self, "encoder_"):
            validate_data(self, table, skip_check_array=True)
        target = self._encode_target(y)
        weight = check_sample_weight(sample_weight, table.shape[0])
        indexed = {"X": X, "y": y, "sample_weight": sample_weight}
        indexed = {k: v for k, v in indexed.items() if isinstance(v, pd.DataFrame | pd.Series)}
        check_aligned(**{"X": table, "y": target, **indexed})
        return table, target, weight

    def _encode_target(self, y: Any) -> NDArray[Any]:
        """The targets as the loss takes them. Sets ``_n_outputs`` if that is not one."""
        raise NotImplementedError

    def _loss(self) -> Loss:
        return CrossEntropy()

    def _draw_seed(self) -> int:
        """One integer from ``random_state``, which is left as it was."""
        source = copy.deepcopy(self.random_state)
        if isinstance(source, np.random.RandomState):
            return int(source.randint(2**31))
        return int(np.random.default_rng(source).integers(2**31))

    def _start(self, X: Any, withheld: Any = (), stream: bool = False) -> EncodedTable:
        """Set ``encoder_``, ``module_`` and ``seed_``, or keep them to resume; encode ``X``."""
        device = resolve_device(self.device)
        layer_sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if hasattr(self, "module_"):
            self.module_: nn.Module = copy.deepcopy(self.module_).to(device)
            check_unchanged(self.module_, self.module, layer_sizes)
            table = self._encode(X)
            self.encoder_.check_withheld(X, withheld)
            return table
        built_in = isinstance(self.module, str)
        if not hasattr(self, "seed_"):
            self.seed_ = self._draw_seed()
        self.encoder_: ColumnEncoder = ColumnEncoder.fit(
            X, self.categorical_features, standardize=built_in, withheld=withheld, stream=stream
        )
        table = self.encoder_.transform(X)
        if built_in:
            self.module_ = build_network(
                self.module,
                self.encoder_.n_numeric_inputs,
                self.encoder_.level_counts,
                layer_sizes,
                self._n_outputs,
                self.seed_,
            ).to(device, torch.float64)
        else:
            self.module_ = adopt_module(self.module, table, self._n_classes, device, self.seed_)
        self.module_.eval()
        return table

    def _train(
        self,
        table: EncodedTable,
        y: NDArray[Any],
        weight: Floats,
        methods: Sequence[TrainingMethod],
        stream: bool = False,
    ) -> None:
        """Run the epochs, or with ``stream`` one pass that carries on from the last chunk."""
        carried = getattr(self, "_carried", {})
        schedule = Schedule.plan(
            len(table),
            self._n_classes,
            1 if stream else self.max_epochs,
            self.batch_size,
            self.learning_rate,
            max((method.min_steps for method in methods), default=0),
            is_linear(self.module_),
        )
        n_rows = len(table) + (carried.get("rows", 0) if stream else 0)
        if stream:
            schedule = replace(schedule, steps_before=carried.get("steps", 0))
        if not hasattr(self, "history_"):
            self.history_ = pd.DataFrame({"epoch": [], "train_loss": []})
        self.n_iter_ = 0
        if not schedule.n_epochs or not any(p.requires_grad for p in self.module_.parameters()):
            return
        restore_methods(methods, carried.get("methods", {}))
        checkpoint = None if stream else self._checkpoint(table, y, weight, methods)
        with self._training_precision(), threads_for(self.module_):
            training = TrainingState(
                self.module_,
                table,
                y,
                weight,
                n_classes=self._n_classes,
                loss=self._loss(),
                methods=methods,
                schedule=schedule,
                shrinkage=self.shrinkage,
                rows_seen=n_rows,
                seed=self.seed_,
                cut=self._cut,
            )
            net = TrainingLoop(
                training, self.weight_decay, self.callbacks, self.verbose
            ).initialize()
            if stream and "optimizer" in carried:
                restore_optimizer(training.optimizer, carried["optimizer"])
            epochs = pd.DataFrame(net.train(checkpoint))
        self._carried = {
            "methods": carried.get("methods", {}) | method_states(methods),
            "steps": carried.get("steps", 0) + training.step,
            "rows": n_rows,
        }
        if stream:
            self._carried["optimizer"] = optimizer_state(training.optimizer)
        self.n_iter_ = len(epochs)
        epochs["epoch"] += len(self.history_)
        earlier = [self.history_] if len(self.history_) else []
        self.history_ = pd.concat([*earlier, epochs], ignore_index=True)

    @contextmanager
    def _training_precision(self) -> Iterator[None]:
        """A built-in net trains in float32 and predicts in float64; the user's keeps its dtype."""
        built_in = isinstance(self.module_, TabularNet)
        if built_in:
            self.module_.float()
        with nullcontext() if built_in else seeded_globally(self.seed_), torch.enable_grad():
            yield
        self.module_.zero_grad()
        self.module_.eval()
        if built_in:
            self.module_.double()

    def _checkpoint(
        self, table: EncodedTable, y: Any, weight: Any, methods: Sequence[TrainingMethod]
    ) -> Checkpoint | None:
        if self.checkpoint is None:
            return None
        if self.random_state is None:
            raise ValueError("checkpoint needs a random_state, to resume the same fit. Set one.")
        ignored = ("callbacks", "checkpoint", "device", "module", "verbose")
        settings = {k: v for k, v in self.get_params(deep=False).items() if k not in ignored}
        weights = dict(self.module_.state_dict())
        identity = [settings, weights, table.values, table.codes, y, weight]
        identity += [[type(method).__name__, vars(method)] for method in methods]
        return Checkpoint(Path(self.checkpoint), joblib.hash(pack(identity)))

    def _encode(self, X: Any) -> EncodedTable:
        """Check new rows against the columns seen at fit, and encode them."""
        check_is_fitted(self, "encoder_")
        X = as_table(X)
        by_name = isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_")
        if not by_name and (not self.encoder_.withheld or X.shape[1] == self.n_features_in_):
            validate_data(self, X, reset=False, skip_check_array=True)
        return self.encoder_.transform(X)

    def _logits(self, table: EncodedTable) -> Floats:
        return predict_logits(self.module_, table)
