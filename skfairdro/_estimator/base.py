"""The base of every estimator: from X to a trained module, and back to logits."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, cast

import joblib
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from skfairdro._data.containers import as_table, check_aligned, container_of, take_rows
from skfairdro._data.encoder import ColumnEncoder, EncodedTable
from skfairdro._data.screening import HANDLE_UNKNOWN
from skfairdro._estimator.choice import NetChoice
from skfairdro._estimator.correction.checks import categorical_for
from skfairdro._estimator.correction.fitting import Correction, check_continued, unread_columns
from skfairdro._estimator.saving.state import dump_state, load_state
from skfairdro._models.incumbent import cross_fitted, visible_rows
from skfairdro._models.info import DescribedModel, ModelInfo, Role, describe
from skfairdro._models.link import IDENTITY, Link
from skfairdro._models.modules import adopt_module, resolve_device
from skfairdro._models.net import FittedNet
from skfairdro._models.packing import pack
from skfairdro._models.predictions import Predictions
from skfairdro._models.recorded import check_columns
from skfairdro._models.threads import one_thread, threads_for
from skfairdro._models.verdict import FairnessResult
from skfairdro._training.checkpoint import (
    Checkpoint,
    behaviour,
    callback_identity,
    method_states,
    restore_methods,
    restore_optimizer,
)
from skfairdro._training.extras import TrainingExtras
from skfairdro._training.loop import TrainingLoop, training_precision
from skfairdro._training.losses import CrossEntropy, Loss
from skfairdro._training.members import OutOfBag
from skfairdro._training.schedule import Schedule
from skfairdro._training.state import Stepper, TrainingMethod, TrainingState
from skfairdro._utils.settings import cpu_by_default
from skfairdro._utils.types import Floats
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
    number,
    options,
    sequence,
)
from skfairdro.networks._architecture import FirstFit
from skfairdro.networks._build import ARCHITECTURES, network_for

_PRIVATE_STATE = ("_net", "_fairness", "_carried", "_encoder", "_movement", "_observed")
_ARCHITECTURE = Rule(
    options(*ARCHITECTURES).description, lambda name: options(*ARCHITECTURES).accepts(name)
)


_WITHOUT_RESULT = (
    "on fairness until it has fitted a fair estimator itself. Around a frozen one, read that "
    "estimator's attributes, or measure this model's predictions with fairness_gap."
)


def declared(path: str) -> Any:
    """A fitted attribute that is read from the estimator's ``ModelInfo``, so it is never stale."""

    def read(model: DescribedModel) -> Any:
        part, _, rest = path.partition(".")
        if (value := getattr(describe(model), part)) is None:
            cause = _WITHOUT_RESULT if part == "result" else "until it is fitted."
            raise AttributeError(f"{type(model).__name__} has no {part} {cause}")
        value = attrgetter(rest)(value) if rest else value
        return value.copy() if isinstance(value, np.ndarray | pd.Series | pd.DataFrame) else value

    return property(read, doc=":meta private:")


@dataclass(repr=False, eq=False, kw_only=True)
class NetEstimator(DescribedModel):
    """An estimator that owns a net. Its fields are the parameters that all estimators share."""

    hidden_layer_sizes: Any = (64, 32)
    module: Any = "mlp"
    categorical_features: Any = "from_dtype"
    handle_unknown: str = "warn"
    max_epochs: int | str = "auto"
    batch_size: int | str = "auto"
    learning_rate: float | str = "auto"
    weight_decay: float = 0.1
    shrinkage: float = 1.0
    callbacks: Any = None
    device: Any = "cpu"
    warm_start: bool = False
    checkpoint: Any = None
    random_state: Any = None
    verbose: int = 0

    _net = cast(FittedNet | None, None)
    _fairness = cast(FairnessResult | None, None)

    encoder_ = declared("encoder")
    module_ = declared("net.module")
    cross_fitted_gap_ = declared("result.cross_fitted_gap")
    _rules: ClassVar[dict[str, Rule]] = {
        "hidden_layer_sizes": options("auto") | sequence(integer(1)) | integer(1),
        "module": options("auto")
        | _ARCHITECTURE
        | instance(nn.Module, "an instance of torch.nn.Module"),
        "handle_unknown": HANDLE_UNKNOWN,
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
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags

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
        if "seed_" not in vars(self):
            self.seed_ = draw_seed(self.random_state)
        try:
            with cpu_by_default():
                yield
        except BaseException:
            self.__dict__ = before
            raise

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, NDArray[Any], Floats]:
        """Check what ``fit`` received: X as a table, the encoded targets, the sample weights."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        table = as_table(X)
        if describe(self).encoder is None:
            validate_data(self, table, skip_check_array=True)
        target = self._encode_target(y)
        weight = check_sample_weight(sample_weight, table.shape[0])
        indexed = {"X": X, "y": y, "sample_weight": sample_weight}
        indexed = {k: v for k, v in indexed.items() if isinstance(v, pd.DataFrame | pd.Series)}
        check_aligned(**{"X": table, "y": target, **indexed})
        return table, target, weight

    def _encode_target(self, y: Any) -> NDArray[Any]:
        """The targets as the loss takes them."""
        raise NotImplementedError

    def _loss(self) -> Loss:
        return CrossEntropy()

    def _link(self, y: Any, weight: Floats) -> Link:
        """How the scores of a new net are to stand to a regressor's predictions."""
        return IDENTITY

    @property
    def _epochs_done(self) -> int:
        return len(vars(self).get("history_", ()))

    def _start(
        self,
        X: Any,
        y: NDArray[Any],
        weight: Floats,
        extras: TrainingExtras,
        withheld: Sequence[int] = (),
        stream: bool = False,
        correction: Correction | None = None,
    ) -> tuple[FittedNet, EncodedTable]:
        """The net to train, which is new unless this fit resumes another; and ``X`` for it.

        With a ``correction``, ``X`` is in the user's own container.
        """
        if self._net is None:
            net, table = self._new_net(X, y, weight, extras, withheld, stream, correction)
        else:
            net, table = self._resumed_net(self._net, X, extras, withheld, stream, correction)
        net.architecture.meet(table, weight, resumed=self._net is not None)
        return self._accepting(net, X, extras), table

    def _accepting(self, net: FittedNet, X: Any, extras: TrainingExtras) -> FittedNet:
        """``net``, which names the rare levels of ``X`` only if it would otherwise refuse them."""
        if self.handle_unknown != "error" and not extras.strict:
            return net
        return replace(net, encoder=net.encoder.accepting(as_table(X)))

    def _new_net(
        self,
        X: Any,
        y: NDArray[Any],
        weight: Floats,
        extras: TrainingExtras,
        withheld: Sequence[int],
        stream: bool,
        correction: Correction | None,
    ) -> tuple[FittedNet, EncodedTable]:
        device, choice = resolve_device(self.device), NetChoice.of(vars(self))
        name, classes = choice.architecture(extras.robust), vars(self).get("classes_")
        left_out = withheld, unread_columns(X, withheld, correction)
        encode = partial(self._first_table, as_table(X), weight, name, extras, *left_out, stream)
        table = encode(self.categorical_features)
        n_classes, link = 0 if classes is None else len(classes), self._link(y, weight)
        signs, incumbent = choice.signs(name, table.encoder, n_classes), None
        if correction is not None:
            scored = correction.score(table, X, y, weight, classes, link)
            (incumbent,) = scored.scorers
            categorical = categorical_for(incumbent, X, table.encoder)
            table = scored.recoded(table if categorical is None else encode(categorical))
        if name is None:
            module = adopt_module(self.module, table, n_classes, device, self.seed_)
        else:
            guides = correction.guides if correction else None
            fit = FirstFit(
                cross_fitted(table) or table, y, weight, n_classes, signs, stream, guides
            )
            with one_thread():
                module = network_for(name, choice.sizes, fit, self.seed_)
            module.to(device, torch.float64).eval()
        return FittedNet(table.encoder, module, classes, self.seed_, 0.0, link, incumbent), table

    def _resumed_net(
        self,
        net: FittedNet,
        X: Any,
        extras: TrainingExtras,
        withheld: Sequence[int],
        stream: bool,
        correction: Correction | None,
    ) -> tuple[FittedNet, EncodedTable]:
        device = resolve_device(self.device)
        NetChoice.of(vars(self)).check_continues(net)
        screening = "warn" if self.handle_unknown == "error" else self.handle_unknown
        encoder = net.encoder.grown(as_table(X)) if stream else net.encoder
        table = self._encode(X, encoder, screening)
        check_continued(net.incumbent, correction, X, encoder)
        net.encoder.check_withheld(as_table(X), withheld)
        if net.architecture.may_rescale and not self._epochs_done:
            table = replace(table, encoder=extras.rescale(net.encoder))
        module = copy.deepcopy(net.module).to(device)
        return replace(net, encoder=table.encoder, module=module, cut=0.0), net.scored(table, X)

    def _first_table(
        self,
        X: Any,
        weight: Floats,
        name: str | None,
        extras: TrainingExtras,
        withheld: Sequence[int],
        unread: Sequence[int],
        stream: bool,
        categorical_features: Any,
    ) -> EncodedTable:
        """``X`` under a new coding for the built-in net ``name``, or else the user's module."""
        counted = X if weight.all() else take_rows(X, np.flatnonzero(weight))
        encoder = ColumnEncoder.fit(
            counted, categorical_features, name is not None, withheld, stream, unread
        )
        encoder = encoder if weight.all() else encoder.having_seen(X)
        if name is not None:
            encoder = extras.rescale(ARCHITECTURES[name].encoding(encoder))
        return encoder.transform(X)

    def _record_no_epochs(self) -> None:
        if not self._epochs_done:
            self.history_ = pd.DataFrame({"epoch": [], "train_loss": []})
        self.n_iter_ = 0

    def _train(
        self,
        net: FittedNet,
        table: EncodedTable,
        y: NDArray[Any],
        weight: Floats,
        methods: Sequence[TrainingMethod],
        stream: bool = False,
    ) -> None:
        """Train a net from ``_start`` in place; with ``stream``, by one more pass.

        A correction learns on out-of-fold scores, and its loss keeps it near those, not the labels.
        """
        carried = vars(self).get("_carried", {})
        if net.incumbent is not None:
            table = cross_fitted(table) or table
            assert table.scores is not None
            y = net.incumbent.targets(table.scores)
        elif net.architecture.n_members > 1:
            methods = [*methods, OutOfBag()]
        stepped = any(isinstance(method, Stepper) for method in methods)
        free = not stream and not stepped and self.batch_size == "auto"
        schedule = Schedule.plan(
            len(table),
            net.architecture.pace(len(table), net.n_classes, free),
            1 if stream else self.max_epochs,
            self.batch_size,
            self.learning_rate,
            max((method.min_steps for method in methods), default=0),
        )
        n_rows = len(table) + (carried.get("rows", 0) if stream else 0)
        if stream:
            schedule = replace(schedule, steps_before=carried.get("steps", 0))
        self._record_no_epochs()
        if not schedule.n_epochs or not any(p.requires_grad for p in net.module.parameters()):
            return
        restore_methods(methods, carried.get("methods", {}))
        checkpoint = None if stream else self._checkpoint(net, table, y, weight, methods)
        with training_precision(net), threads_for(net.module):
            training = TrainingState(
                net,
                table,
                y,
                weight,
                loss=self._loss(),
                methods=methods,
                schedule=schedule,
                shrinkage=self.shrinkage,
                rows_seen=n_rows,
            )
            loop = TrainingLoop(training, self.weight_decay, self.callbacks, self.verbose)
            loop.initialize()
            if stream and "optimizer" in carried:
                restore_optimizer(training.optimizer, carried["optimizer"])
            epochs = pd.DataFrame(loop.train(checkpoint))
        self._carried = {
            "methods": carried.get("methods", {}) | method_states(methods),
            "steps": carried.get("steps", 0) + training.step,
            "rows": n_rows,
        }
        if net.encoder.averages_unseen:
            counts = np.bincount(
                table.codes.ravel(), weight.repeat(table.codes.shape[1]), net.encoder.n_levels
            )
            self._carried["levels"] = counts + carried.get("levels", 0)
            net.architecture.average_unseen(self._carried["levels"])
        if stream:
            self._carried["optimizer"] = training.optimizer.moments
        self.n_iter_ = len(epochs)
        epochs["epoch"] += len(self.history_)
        earlier = [self.history_] if len(self.history_) else []
        self.history_ = pd.concat([*earlier, epochs], ignore_index=True)

    def _checkpoint(
        self,
        net: FittedNet,
        table: EncodedTable,
        y: Any,
        weight: Any,
        methods: Sequence[TrainingMethod],
    ) -> Checkpoint | None:
        if self.checkpoint is None:
            return None
        if self.random_state is None:
            raise ValueError("checkpoint needs a random_state, to resume the same fit. Set one.")
        ignored = ("callbacks", "checkpoint", "device", "estimator", "module", "verbose")
        settings = {k: v for k, v in self.get_params(deep=False).items() if k not in ignored}
        identity = [settings, dict(net.module.state_dict()), table.values, table.codes, y, weight]
        identity += [[type(method).__name__, vars(method)] for method in methods]
        identity += [behaviour(net, table), callback_identity(self.callbacks)]
        return Checkpoint(Path(self.checkpoint), joblib.hash(pack(identity)))

    @property
    def _screening(self) -> str:
        """What to do with values that the fit did not see. It may be set after the fit."""
        check_parameters({"handle_unknown": HANDLE_UNKNOWN}, vars(self))
        return self.handle_unknown

    def _encode(self, X: Any, encoder: ColumnEncoder, screening: str | None = None) -> EncodedTable:
        """Check new rows against the columns seen at fit, and encode them."""
        X = as_table(X)
        by_name = isinstance(X, pd.DataFrame) and "feature_names_in_" in vars(self)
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
