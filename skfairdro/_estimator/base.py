"""The base of every estimator: from X to a trained module, and back to logits."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted, validate_data

from skfairdro._data.containers import as_table, check_aligned, container_of
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.screening import HANDLE_UNKNOWN
from skfairdro._estimator.attributes import FittedState
from skfairdro._estimator.correction.checks import categorical_for
from skfairdro._estimator.correction.fitting import is_continued
from skfairdro._estimator.inputs import FitInputs, changed_since_fit
from skfairdro._estimator.saving.state import dump_state, load_state
from skfairdro._models.boosters import is_booster
from skfairdro._models.incumbent import cross_fitted, visible_rows
from skfairdro._models.modules import adopt_module, resolve_device, threads_for
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import IDENTITY, Link, Predictions
from skfairdro._models.probe import check_columns
from skfairdro._models.stack import ModelInfo, Role, describe
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.callbacks import CALLBACKS
from skfairdro._training.checkpoint import (
    FitCheckpoint,
    method_states,
    restore_methods,
    resume_stream,
    stream_state,
)
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.loop import TrainingLoop, training_precision, unscaled_inputs
from skfairdro._training.losses import CrossEntropy, Loss
from skfairdro._training.members import OutOfBag
from skfairdro._training.optimizer import OPTIMIZER, WEIGHT_DECAY, OptimizerChoice, Schedule
from skfairdro._training.state import Stepper, TrainingMethod, TrainingState
from skfairdro._utils.settings import cpu_by_default, one_thread
from skfairdro._utils.text import advised
from skfairdro._utils.types import Array, Floats, Indices
from skfairdro._utils.validation import (
    BOOLEAN,
    NONE,
    POSITIVE,
    Rule,
    check_parameters,
    check_sample_weight,
    draw_seed,
    inherited,
    instance,
    integer,
    is_auto,
    number,
    options,
    sequence,
)
from skfairdro.networks import TabularNet
from skfairdro.networks._architecture import FirstFit
from skfairdro.networks._build import ARCHITECTURES, network_for

_PRIVATE_STATE = ("_net", "_fairness", "_carried", "_encoder", "_movement", "_observed", "_recipe")
# The table is read at each fit, so that an architecture may join it later.
_ARCHITECTURE = Rule(
    options(*ARCHITECTURES).description, lambda name: options(*ARCHITECTURES).accepts(name)
)


@dataclass(repr=False, eq=False, kw_only=True)
class NetEstimator(FittedState):
    """An estimator that owns a net. Its fields are the parameters that all estimators share."""

    hidden_layer_sizes: Any = "auto"
    module: Any = "auto"
    categorical_features: Any = "from_dtype"
    handle_unknown: str = "warn"
    max_epochs: int | str = "auto"
    batch_size: int | str = "auto"
    learning_rate: float | str = "auto"
    weight_decay: float = WEIGHT_DECAY
    shrinkage: float = 1.0
    optimizer: Any = None
    callbacks: Any = None
    device: Any = "cpu"
    warm_start: bool = False
    checkpoint: Any = None
    random_state: Any = None
    verbose: int = 0

    _rules: ClassVar[dict[str, Rule]] = {
        "hidden_layer_sizes": options("auto") | sequence(integer(1)) | integer(1),
        "module": options("auto")
        | _ARCHITECTURE
        | Rule("a torch.nn.Module or its class", callable),
        "handle_unknown": HANDLE_UNKNOWN,
        "max_epochs": options("auto") | integer(0),
        "batch_size": options("auto") | integer(1),
        "learning_rate": options("auto") | POSITIVE,
        "weight_decay": number(0),
        "shrinkage": number(0),
        "callbacks": CALLBACKS,
        "optimizer": OPTIMIZER,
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
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def __sklearn_clone__(self) -> Any:
        """A Booster is shared, as a frozen model is. LightGBM's copy forgets its best round."""
        new = super().__sklearn_clone__()
        if is_booster(given := getattr(self, "estimator", None)):
            new.estimator = given
        return new

    def __skfairdro_info__(self) -> ModelInfo:
        net = self._net
        encoder = net.encoder if net else None
        return ModelInfo(
            Role.NET, net, encoder, result=self._fairness, handle_unknown=self.handle_unknown
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module_" and self._net is not None:
            name, value = "_net", replace(self._net, module=value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return dump_state(self.__dict__)

    @cpu_by_default()
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(load_state(type(self), state))

    def _check_parameters(self) -> None:
        check_parameters(inherited(type(self), "_rules"), vars(self))
        self._check_prefixed()

    def _fit(
        self,
        X: Any,
        y: Any,
        extras: TrainingExtras,
        sample_weight: Any = None,
        sensitive_features: Any = None,
    ) -> FairnessResult:
        """Fit with a wrapper's ``extras``. Returns the verdict on that wrapper's predictions."""
        raise NotImplementedError

    @contextmanager
    def _fitting(self, resume: bool) -> Iterator[None]:
        """Forget an earlier fit unless ``resume``. If this one fails, leave all as it was."""
        self._check_parameters()
        before = dict(vars(self))
        if not resume:
            for name in before:
                if name in _PRIVATE_STATE or (name.endswith("_") and name[0] != "_"):
                    delattr(self, name)
        if not hasattr(self, "seed_"):
            self.seed_ = draw_seed(self.random_state)
        try:
            with cpu_by_default():
                yield
        except BaseException:
            self.__dict__ = before
            raise

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Array, Floats]:
        """Check what ``fit`` received: X as a table, the encoded targets, the sample weights."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = as_table(X)
        if describe(self).encoder is None and not hasattr(self, "n_features_in_"):  # not for X_val
            validate_data(self, table, skip_check_array=True)
        target = self._encode_target(y)
        weight = check_sample_weight(sample_weight, table.shape[0])
        indexed = {"X": X, "y": y, "sample_weight": sample_weight}
        indexed = {k: v for k, v in indexed.items() if isinstance(v, pd.DataFrame | pd.Series)}
        check_aligned(**{"X": table, "y": target, **indexed})
        return table, target, weight

    def _encode_target(self, y: Any) -> Array:
        """The targets as the loss takes them."""
        raise NotImplementedError

    def _loss(self) -> Loss:
        return CrossEntropy()

    def _link(self, y: Any, weight: Floats) -> Link:
        """How the scores of a new net are to stand to a regressor's predictions."""
        return IDENTITY

    def _net_for(self, inputs: FitInputs) -> tuple[FittedNet, EncodedTable]:
        """The net to train, which is new unless this fit resumes another; and the rows for it."""
        last = self._net
        net, table = self._new_net(inputs) if last is None else self._resumed_net(last, inputs)
        net.architecture.adapt_to(table, inputs.weight, resumed=last is not None)
        return self._accepting(net, inputs.X, inputs.extras), table

    def _accepting(self, net: FittedNet, X: Any, extras: TrainingExtras) -> FittedNet:
        """``net``, which names the rare levels of ``X`` only if it would otherwise refuse them."""
        if self.handle_unknown != "error" and not extras.strict:
            return net
        return replace(net, encoder=net.encoder.accepting(as_table(X)))

    @property
    def _sizes(self) -> list[int] | None:
        sizes = self.hidden_layer_sizes
        return None if isinstance(sizes, str) else np.atleast_1d(sizes).tolist()

    def _architecture_name(self, inputs: FitInputs) -> str | None:
        """The name of the built-in net; None for the user's module.

        ``"auto"`` means curves, but under robust training the MLP, whose certificates are narrower.
        Only curves can keep ``monotonic_cst``.
        """
        if self.module != "auto":
            return self.module if isinstance(self.module, str) else None
        return "mlp" if inputs.extras.robust and inputs.monotonic_cst is None else "curves"

    def _new_net(self, inputs: FitInputs) -> tuple[FittedNet, EncodedTable]:
        X, y, weight, correction = inputs.X, inputs.y, inputs.weight, inputs.correction
        device, name = resolve_device(self.device), self._architecture_name(inputs)
        table = inputs.first_table(name, self._sizes, self.categorical_features)
        classes, link = self._classes, self._link(y, weight)
        n_classes = 0 if classes is None else len(classes)
        signs, incumbent = inputs.signs(name, table.encoder, n_classes), None
        if correction is not None:
            scored = correction.score(table, X, y, weight, classes, link)
            inputs, incumbent = inputs.around(scored, None if is_auto(self.module) else name)
            first, name = name, self._architecture_name(inputs)
            categorical = categorical_for(incumbent, X, table.encoder)
            if categorical is not None or name != first:
                table = inputs.first_table(
                    name, self._sizes, categorical or self.categorical_features
                )
            table = scored.recoded(table)
            signs = inputs.signs(name, table.encoder, n_classes)
        if name is None:
            module = self._own_module(table, n_classes, self.seed_)
            module = adopt_module(module, table, n_classes, device, self.seed_)
        else:
            fit = FirstFit(cross_fitted(table) or table, y, weight, n_classes, signs, inputs.stream)
            if correction is not None:
                fit = fit._replace(memberships=correction.memberships, cautious=correction.cautious)
            with one_thread():
                module = network_for(name, self._sizes, fit, self.seed_)
            module.to(device, torch.float64).eval()
        return FittedNet(table.encoder, module, classes, self.seed_, 0.0, link, incumbent), table

    def _resumed_net(self, net: FittedNet, inputs: FitInputs) -> tuple[FittedNet, EncodedTable]:
        X, device = inputs.X, resolve_device(self.device)
        self._check_continues(net, inputs)
        screening = "warn" if self.handle_unknown == "error" else self.handle_unknown
        encoder = net.encoder.grown(as_table(X)) if inputs.stream else net.encoder
        table = self._encode(X, encoder, screening)
        if not is_continued(net.incumbent, inputs.correction, X, encoder):
            raise changed_since_fit("estimator")
        net.encoder.check_withheld(as_table(X), inputs.withheld)
        if net.architecture.may_rescale and not self._epochs_done:
            table = replace(table, encoder=inputs.extras.rescale(net.encoder))
        module = copy.deepcopy(net.module).to(device)
        return replace(net, encoder=table.encoder, module=module, cut=0.0), net.scored(table, X)

    def _check_continues(self, net: FittedNet, inputs: FitInputs) -> None:
        """Refuse to resume a net that is not the one asked for. Any suits ``"auto"``."""
        name, same = None, callable(self.module) and self._recipe == self._present_recipe
        if isinstance(net.module, TabularNet):
            name, sizes = net.module.spec["name"], net.module.spec["hidden_layer_sizes"]
            same = self.module in ("auto", name) and self._sizes in (None, sizes)
        signs = inputs.signs(name, net.encoder, net.n_classes)
        if not same:
            raise changed_since_fit("module, a module__* parameter or hidden_layer_sizes")
        if net.incumbent is not None and inputs.monotonic_cst is None:
            return  # it has the incumbent's signs, or was fitted without them
        if {j: signs[j] for j in np.flatnonzero(signs).tolist()} != net.architecture.monotone:
            raise changed_since_fit("monotonic_cst")

    def _record_no_epochs(self) -> None:
        if not self._epochs_done:
            self.history_ = pd.DataFrame({"epoch": [], "train_loss": []})
        self.n_iter_ = 0

    def _train(
        self,
        net: FittedNet,
        table: EncodedTable,
        y: Array,
        weight: Floats,
        methods: Sequence[TrainingMethod],
        stream: bool = False,
        people: Indices | None = None,
        left_out: Indices | None = None,
    ) -> None:
        """Train a net from ``_net_for`` in place; with ``stream``, by one more pass.

        A correction learns on out-of-fold scores, and its loss keeps it near those, not the labels.
        """
        carried = self._carried
        if net.incumbent is not None:
            table = cross_fitted(table) or table
            assert table.scores is not None
            y = net.incumbent.targets(table.scores)
        elif net.architecture.n_members > 1:
            methods = [*methods, OutOfBag()]
        optimizer = OptimizerChoice(self.weight_decay, self.optimizer, self._settings("optimizer"))
        schedule = self._plan(net, len(table), methods, optimizer, stream)
        n_rows = len(table) + (carried.get("rows", 0) if stream else 0)
        callbacks = self._callbacks_for(net.module, stream)
        self._record_no_epochs()
        trainable = any(p.requires_grad or callbacks for p in net.module.parameters())
        if not schedule.n_epochs or not trainable:
            return
        restore_methods(methods, carried.get("methods", {}))
        with training_precision(net), threads_for(net.module):
            training = TrainingState(
                net,
                table,
                y,
                weight,
                loss=self._loss(),
                methods=methods,
                schedule=schedule,
                optimizer=optimizer,
                shrinkage=self.shrinkage,
                rows_seen=n_rows,
                people=people,
                left_out=left_out,
                has_callbacks=bool(callbacks),
            )
            earlier = self.history_.to_dict("records") if stream and callbacks else []
            if stream:
                resume_stream(training, carried)
            elif self.checkpoint is not None:
                saving = FitCheckpoint(self.get_params(deep=False), training, callbacks)
                callbacks = [*callbacks, ("fit_checkpoint", saving)]
            epochs = pd.DataFrame(TrainingLoop(training, callbacks, self.verbose, earlier).train())
        self._carried = {
            "methods": carried.get("methods", {}) | method_states(methods),
            "steps": carried.get("steps", 0) + training.step,
            "rows": n_rows,
        }
        if net.encoder.averages_unseen:
            by_cell = weight.repeat(table.codes.shape[1])
            counts = np.bincount(table.codes.ravel(), by_cell, net.encoder.n_levels)
            self._carried["levels"] = counts + carried.get("levels", 0)
            net.architecture.average_unseen(self._carried["levels"])
        if stream:
            self._carried.update(stream_state(training))
        self.n_iter_ = len(epochs)
        epochs["epoch"] = len(self.history_) + 1 + epochs.index
        parts = [self.history_, epochs] if len(self.history_) else [epochs]
        self.history_ = pd.concat(parts, ignore_index=True)

    def _plan(
        self,
        net: FittedNet,
        n_rows: int,
        methods: Sequence[TrainingMethod],
        optimizer: OptimizerChoice,
        stream: bool,
    ) -> Schedule:
        """The schedule. Under a solver with plain steps, its rate is their size."""
        stepper = next((method for method in methods if isinstance(method, Stepper)), None)
        free = not stream and stepper is None and self.batch_size == "auto"
        plain = stepper.plain_rate if stepper else None
        schedule = Schedule.plan(
            n_rows,
            optimizer.suited(net.architecture.auto_settings(n_rows, net.n_classes, free)),
            1 if stream else self.max_epochs,
            self.batch_size,
            plain[1] if plain else optimizer.rate(self.learning_rate),
            max((method.min_steps for method in methods), default=0),
        )
        return replace(schedule, steps_before=self._carried.get("steps", 0)) if stream else schedule

    def _training_causes(self, net: FittedNet | None) -> list[str]:
        """Why its own training may have left ``net`` of no use."""
        if net is None or self.estimator is not None:
            return []
        if not self._epochs_done:
            return [f"{advised('max_epochs')}=0 leaves the net untrained"] * (self.max_epochs == 0)
        rate = advised("optimizer__lr" if "lr" in self._settings("optimizer") else "learning_rate")
        chosen = self.optimizer is not None or "__lr" in rate or self.learning_rate != "auto"
        return unscaled_inputs(net) + [f"the steps are of the wrong size (change {rate})"] * chosen

    @property
    def _screening(self) -> str:
        """What to do with values that the fit did not see. It may be set after the fit."""
        HANDLE_UNKNOWN.check("handle_unknown", self.handle_unknown)
        return self.handle_unknown

    def _encode(self, X: Any, encoder: ColumnEncoder, screening: str | None = None) -> EncodedTable:
        """Check new rows against the columns seen at fit, and encode them."""
        X = as_table(X)
        by_name = isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_")
        if not by_name and (not encoder.withheld or X.shape[1] == self.n_features_in_):
            validate_data(self, X, reset=False, skip_check_array=True)
        return encoder.transform(X, screening or self._screening)

    def _predictions(self, X: Any) -> Predictions:
        """The net's answers. It is read once, as another thread may publish a new one."""
        if (net := self._net) is None:
            check_is_fitted(self, "encoder_")
        assert net is not None
        if net.incumbent is not None and net.incumbent.container != container_of(X):
            inner = net.incumbent.estimator
            check_columns(inner, visible_rows(X, net.encoder, inner))
        return net.predictions(net.scored(self._encode(X, net.encoder), X))
