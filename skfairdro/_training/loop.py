"""The private skorch net whose loop runs every fit."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from skorch import NeuralNet
from skorch.callbacks import Callback, EarlyStopping, LRScheduler, PassthroughScoring
from torch import Tensor
from tqdm.auto import tqdm

from skfairdro._data.encoder import Batch
from skfairdro._models.modules import seeded_globally
from skfairdro._models.net import FittedNet
from skfairdro._models.predictions import probabilities
from skfairdro._training.members import random_folds
from skfairdro._training.state import TrainingState
from skfairdro._utils.types import Indices

_VALIDATION_FOLDS = 10
_BLOW_UP = 1e4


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
        net.training.module.eval()
        for method in net.training.methods:
            method.end_epoch(net.training)
            net.history[-1].update(method.record())
        net.progress.set_postfix(loss=net.history[-1]["train_loss"], refresh=False)
        net.progress.update()


class TrainingLoop(ClassifierMixin, NeuralNet):
    """Trains the module of a ``TrainingState``, through skorch's ``fit_loop`` and ``train_step``.

    Callbacks see a batch as the pair ``(Batch, y)``.
    """

    def __init__(self, training: TrainingState, callbacks: list[Any], verbose: int) -> None:
        super().__init__(
            training.module,
            criterion=torch.nn.Identity,
            max_epochs=training.n_epochs,
            batch_size=training.schedule.batch_size,
            lr=training.schedule.learning_rate,
            callbacks=copy.deepcopy(callbacks),
            device=None,
            verbose=verbose,
        )
        self.training = training
        self.classes_ = np.arange(training.n_classes)
        self._first_loss = math.nan

    def __sklearn_tags__(self) -> Any:
        kind = "classifier" if self.training.n_classes else "regressor"
        return replace(super().__sklearn_tags__(), estimator_type=kind)  # for scoring callbacks

    def train(self) -> list[dict[str, Any]]:
        """Run the epochs that remain, and return ``records``.

        This stands for skorch's ``fit``, which takes Ctrl-C for a wish to stop early.
        """
        training = self.initialize().training
        self._own_schedule = not self._callbacks_of(LRScheduler)
        self.notify("on_train_begin", X=training.table, y=training.y)
        for method in training.methods:
            method.start(training)
        done = len(self.history)
        self.progress = tqdm(
            total=self.max_epochs, initial=done, unit="epoch", disable=not self.verbose
        )
        try:
            with self.progress:
                self.fit_loop(training.table, training.y, self.max_epochs - done)
        except KeyboardInterrupt:
            if all(each.misses_ != each.patience for each in self._callbacks_of(EarlyStopping)):
                raise
        self.notify("on_train_end", X=training.table, y=training.y)
        for method in training.methods:
            method.finish(training)
        training.project()
        self._check_convergence(self.history[-1]["train_loss"] / _BLOW_UP)
        return self.records()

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
        return _Rows(training, rows[~held[rows]]), _Rows(training, rows[held[rows]])

    def get_iterator(self, dataset: _Rows, training: bool = False) -> _Rows:
        return dataset

    def get_all_learnable_params(self) -> Iterator[tuple[str, Tensor]]:
        """Those that have entries: torch cannot take every norm of an empty gradient."""
        return (pair for pair in super().get_all_learnable_params() if pair[1].numel())

    def on_epoch_begin(self, net: NeuralNet, dataset_train: _Rows, **kwargs: Any) -> None:
        training = self.training
        if self.history:
            del self.history[-1]["batches"][:-1]  # memory stays flat
        training.go_to_epoch(len(self.history))
        super().on_epoch_begin(net, **kwargs)
        dataset_train.order = training.rng.permutation(dataset_train.rows)
        training.module.eval()
        for method in training.methods:
            method.start_epoch(training)
        training.module.train()

    def train_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        training = self.training
        if self._own_schedule:
            training.optimizer.param_groups[0]["lr"] = training.schedule.rate_at(training.step)
        if training.stepper is None:
            step = super().train_step(batch)
        else:
            step = {"loss": torch.tensor(training.stepper.step(batch[0], training)), "y_pred": None}
        training.project()
        training.step += 1
        if not math.isfinite(loss := step["loss"].item()):
            self._check_convergence(loss)
        if math.isnan(self._first_loss):
            self._first_loss = loss
        return step

    def train_step_single(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        prepared = self.training.prepare(batch[0])
        logits = self.training.backward(prepared)
        loss = self.training.mean_loss(prepared, logits)
        return {"loss": loss, "y_pred": logits[: len(batch[0])]}

    @torch.no_grad()
    def validation_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        self.training.module.eval()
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
            raise ValueError(
                f"Training diverged in epoch {self.training.epoch + 1}: the loss or the weights "
                f"blew up. Lower learning_rate (now {self.lr:g}) or the solver's step sizes; with "
                "your own module, scale its inputs too."
            )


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
