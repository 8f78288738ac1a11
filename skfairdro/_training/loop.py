"""The private skorch net whose loop runs every fit."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from skorch import NeuralNet
from skorch.callbacks import Callback, EarlyStopping, LRScheduler, PassthroughScoring
from skorch.utils import TeeGenerator
from torch import Tensor
from tqdm.auto import tqdm

from skfairdro._data.encoder import Batch
from skfairdro._models.modules import seeded_globally
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import probabilities
from skfairdro._training.callbacks import Named
from skfairdro._training.members import random_folds
from skfairdro._training.state import TrainingState
from skfairdro._utils.refusals import refuse
from skfairdro._utils.text import advised
from skfairdro._utils.types import Indices

_VALIDATION_FOLDS = 10
_BLOW_UP = 1e4
_UNSCALED = 10.0  # the typical size of a column's values, past which plain layers learn badly


class _Rows:
    """skorch's dataset, and its iterator too: some rows of the table, in their present order."""

    def __init__(self, training: TrainingState, rows: Indices) -> None:
        self.training, self.rows, self.order = training, rows, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Batch, Tensor | None]]:
        return ((batch, batch.y) for batch in self.training.batches(self.order))


class _EndOfEpoch(Callback):
    """Runs once the epoch's losses are recorded, and before the user's callbacks."""

    def on_epoch_end(self, net: "TrainingLoop", **kwargs: Any) -> None:
        net.history.record("dur", time.perf_counter() - net.epoch_began)
        net.training.set_mode(train=False)
        for method in net.training.methods:
            method.end_epoch(net.training)
            net.history[-1].update(method.record())
        net.progress.set_postfix(loss=net.history[-1]["train_loss"], refresh=False)
        net.progress.update()


class TrainingLoop(ClassifierMixin, NeuralNet):
    """Trains the module of a ``TrainingState``, through skorch's ``fit_loop`` and ``train_step``.

    Callbacks see a batch as the pair ``(Batch, y)``. ``earlier`` holds the records of a
    stream's earlier chunks, from which the callbacks count their epochs on.
    """

    def __init__(
        self,
        training: TrainingState,
        callbacks: Named,
        verbose: int,
        earlier: Sequence[dict[Any, Any]] = (),
    ) -> None:
        super().__init__(
            training.module,
            criterion=torch.nn.Identity,
            max_epochs=training.n_epochs,
            batch_size=training.schedule.batch_size,
            lr=training.schedule.learning_rate,
            callbacks=callbacks,
            device=None,
            verbose=verbose,
        )
        self.training = training
        self.classes_ = np.arange(training.n_classes)
        self._first_loss, self._earlier = math.nan, earlier
        self._saved_weights: dict[str, Any] | None = None

    def __sklearn_tags__(self) -> Any:
        kind = "classifier" if self.training.n_classes else "regressor"
        return replace(super().__sklearn_tags__(), estimator_type=kind)  # for scoring callbacks

    def train(self) -> list[dict[str, Any]]:
        """Run the epochs that remain, and return ``records``.

        This stands for skorch's ``fit``, which takes Ctrl-C for a wish to stop early.
        """
        training = self.initialize().training
        training.scheduled = bool(self._callbacks_of(LRScheduler))
        hooks = {getattr(type(each), "on_grad_computed", None) for _, each in self.callbacks_}
        if hooks != {Callback.on_grad_computed}:
            training.show_gradients = self._show_gradients
        self.notify("on_train_begin", X=training.table, y=training.y)
        self._catch_up()
        training.project()
        for method in training.methods:
            method.start(training)
        done = len(self.history) - len(self._earlier)
        self.progress = tqdm(
            total=self.max_epochs, initial=done, unit="epoch", disable=not self.verbose
        )
        try:
            with self.progress:
                self.fit_loop(training.table, training.y, self.max_epochs - done)
        except KeyboardInterrupt:
            if all(each.misses_ != each.patience for each in self._callbacks_of(EarlyStopping)):
                raise
        if training.stepper is not None:  # before a callback saves its weights, or loads better
            training.stepper.finish(training)
        self.notify("on_train_end", X=training.table, y=training.y)
        training.project()
        for method in training.methods:
            if method is not training.stepper:
                method.finish(training)
        training.architecture.projection()()
        self._check_convergence(self.history[-1]["train_loss"] / _BLOW_UP)
        return self.records()[len(self._earlier) :]

    def _catch_up(self) -> None:
        """Take the history and the schedulers through the earlier chunks."""
        if self._earlier:
            self.optimizer_.step()  # without gradients, and only as schedulers ask for one first
        schedulers = self._callbacks_of(LRScheduler)
        for record in self._earlier:
            self.history.append({**record, "batches": []})
            for scheduler in schedulers:
                scheduler.on_epoch_end(self)

    def _show_gradients(self) -> None:
        named = TeeGenerator(self.get_all_learnable_params())
        self.notify("on_grad_computed", named_parameters=named, batch=self._batch, training=True)

    def save_params(self, *args: Any, **files: Any) -> None:
        if files.get("f_module") is not None:  # as a Checkpoint names its f_params
            self._saved_weights = copy.deepcopy(self.module_.state_dict())
        super().save_params(*args, **files)

    def load_params(self, *args: Any, checkpoint: Any = None, **others: Any) -> None:
        """Return to the weights that this fit saved last. Another may have written the file."""
        if checkpoint is None or self._saved_weights is None:
            refuse("callbacks", "weights from another fit")
        self.module_.load_state_dict(self._saved_weights)

    def records(self) -> list[dict[str, Any]]:
        """The plain figures of each epoch so far."""
        return [
            {
                name: value.item() if isinstance(value, np.generic) else value
                for name, value in epoch.items()
                if np.isscalar(value) and not name.endswith(("_best", "_batch_count"))
            }
            for epoch in self.history
        ]

    def get_default_callbacks(self) -> list[tuple[str, Callback]]:
        return [
            ("train_loss", PassthroughScoring("train_loss", on_train=True)),
            ("valid_loss", PassthroughScoring("valid_loss")),
            ("end_of_epoch", _EndOfEpoch()),
        ]

    def initialize_optimizer(self, triggered_directly: Any = None) -> Self:
        self.optimizer_ = self.training.optimizer
        return self

    def get_split_datasets(self, X: Any, y: Any = None, **_: Any) -> tuple[_Rows, _Rows | None]:
        """Rows are held out only if one of the user's callbacks reads them."""
        validates = any(
            str(getattr(each, "monitor", "")).startswith("valid")
            or not getattr(each, "on_train", True)
            for _, each in self.callbacks_[len(self.get_default_callbacks()) :]
        )
        training = self.training
        rows = np.random.default_rng(training.net.seed).permutation(len(X))
        if not validates:
            return _Rows(training, rows), None
        held = random_folds(len(X), training.people, _VALIDATION_FOLDS, training.net.seed + 1) == 0
        training.rows = np.flatnonzero(~held)
        return _Rows(training, rows[~held[rows]]), _Rows(training, rows[held[rows]])

    def get_iterator(self, dataset: _Rows, training: bool = False) -> _Rows:
        return dataset

    def get_all_learnable_params(self) -> Iterator[tuple[str, Tensor]]:
        """Those that have entries: torch cannot take every norm of an empty gradient."""
        return (pair for pair in super().get_all_learnable_params() if pair[1].numel())

    def on_epoch_begin(self, net: NeuralNet, dataset_train: _Rows, **kwargs: Any) -> None:
        training, self.epoch_began = self.training, time.perf_counter()
        if self.history:
            del self.history[-1]["batches"][:-1]  # memory stays flat
        training.go_to_epoch(len(self.history) - len(self._earlier))
        super().on_epoch_begin(net, **kwargs)
        dataset_train.order = training.rng.permutation(dataset_train.rows)
        training.set_mode(train=False)
        for method in training.methods:
            method.start_epoch(training)
        training.set_mode(train=True)

    def train_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        training, self._batch = self.training, batch
        training.follow_schedule()
        if self.callbacks:
            training.project()
        if training.stepper is None:
            step = super().train_step(batch)
        else:
            loss, logits = training.stepper.step(batch[0], training)
            step = {"loss": loss, "y_pred": logits[: len(batch[0])]}
        training.project()
        training.step += 1
        if not math.isfinite(value := step["loss"].item()):
            self._check_convergence(value)
        if math.isnan(self._first_loss):
            self._first_loss = value
        return step

    def train_step_single(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        prepared = self.training.prepare(batch[0])
        logits = self.training.backward(prepared)
        loss = self.training.mean_loss(prepared, logits)
        return {"loss": loss, "y_pred": logits[: len(batch[0])]}

    @torch.no_grad()
    def validation_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        self.training.set_mode(train=False)
        logits = self.training.logits(batch[0])
        return {"loss": self.training.mean_loss(batch[0], logits), "y_pred": logits}

    def predict_proba(self, X: Any) -> Any:
        """Class probabilities of the logits that a scoring callback has cached."""
        return probabilities(self._cached_logits(X))

    def predict(self, X: Any) -> Any:
        """Class indices, or a regressor's predictions of its scaled targets."""
        if self.training.n_classes:
            return self.predict_proba(X).argmax(axis=1)
        link = self.training.net.link
        return link.standardised(link.mean(self._cached_logits(X)))

    def _cached_logits(self, X: Any) -> Any:
        return torch.cat(list(self.forward_iter(X))).cpu().double().numpy()

    def _callbacks_of(self, kind: type) -> list[Any]:
        return [callback for _, callback in self.callbacks_ if isinstance(callback, kind)]

    def _check_convergence(self, loss: float) -> None:
        finite = all(p.isfinite().all() for p in self.training.parameters)
        if not finite or not math.isfinite(loss) or loss > max(1, self._first_loss):
            training = self.training
            name = "optimizer__lr" if "lr" in training.choice.settings else "learning_rate"
            name, rate = (training.stepper and training.stepper.plain_rate) or (name, self.lr)
            scheduler = ", or the rates of the LRScheduler" * training.scheduled
            causes = "".join(f" The likely cause: {c}." for c in unscaled_inputs(training.net))
            raise ValueError(
                f"Training diverged in epoch {training.epoch + 1}: the loss or the weights blew "
                f"up.{causes} Lower {advised(name)} (now {rate:g}){scheduler}."
            )


def unscaled_inputs(net: FittedNet) -> list[str]:
    """As a cause of failed training, the largest column that the user's module gets raw."""
    encoder = net.encoder
    sizes = np.hypot(encoder.median, encoder.std)
    first = type(net.architecture.layers()[0]).__name__
    if net.architecture.built_in or "BatchNorm" in first or not sizes.max(initial=0) > _UNSCALED:
        return []
    return [
        f"your module gets its inputs unscaled, and column "
        f"{encoder.names[encoder.numeric[sizes.argmax()]]!r} has values of about {sizes.max():.3g} "
        "(put a StandardScaler before the estimator, or scale them in the module)"
    ]


@contextmanager
def training_precision(net: FittedNet) -> Iterator[None]:
    """A built-in net trains in float32 and predicts in float64; the user's keeps its dtype."""
    built_in = net.architecture.built_in
    if built_in:
        net.module.float()
    for parameter in net.module.parameters():  # the optimizer and the solvers read them flat
        parameter.data = parameter.data.contiguous()
    with nullcontext() if built_in else seeded_globally(net.seed), torch.enable_grad():
        yield
    net.module.zero_grad()
    net.module.eval()
    if built_in:
        net.module.double()
