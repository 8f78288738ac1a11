"""The private skorch net that runs the epochs and the user's callbacks."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, LRScheduler, PassthroughScoring
from skorch.utils import TeeGenerator
from tqdm.auto import tqdm

from skfairdro._models.modules import seeded_globally
from skfairdro._models.net import FittedNet
from skfairdro._training.checkpoint import Checkpoint, restore_callbacks, restore_training
from skfairdro._training.optimizer import AdamW
from skfairdro._training.state import TrainingState

_VALIDATION_SHARE = 0.1
_BLOW_UP = 1e4
_BATCHES_AT_ONCE = 16


class _StopTraining(Exception):
    """``EarlyStopping`` has run out of patience."""


class TrainingLoop(ClassifierMixin, NeuralNet):
    """Trains the module of a ``TrainingState``.

    Callbacks see a batch as the pair ``(Batch, y)``. Unlike skorch's own loop, this one lets
    Ctrl-C through.
    """

    def __init__(
        self, training: TrainingState, weight_decay: float, callbacks: Any, verbose: int
    ) -> None:
        super().__init__(
            training.module,
            criterion=torch.nn.Identity,
            max_epochs=training.n_epochs,
            batch_size=training.batch_size,
            lr=training.schedule.learning_rate,
            callbacks=copy.deepcopy(callbacks),
            device=None,
            verbose=verbose,
        )
        self.training = training
        self.weight_decay = weight_decay
        self.classes_ = np.arange(training.n_classes)
        self._first_loss = math.nan

    def get_default_callbacks(self) -> list[Any]:
        if not self.callbacks:
            return []
        return [
            ("train_loss", PassthroughScoring("train_loss", on_train=True)),
            ("valid_loss", PassthroughScoring("valid_loss")),
        ]

    def initialize_optimizer(self, triggered_directly: Any = None) -> "TrainingLoop":
        self.optimizer_ = AdamW(self.training.parameters, self.lr, self.weight_decay)
        self.training.optimizer = self.optimizer_
        return self

    def initialize_callbacks(self) -> "TrainingLoop":
        super().initialize_callbacks()
        callbacks = [callback for _, callback in self.callbacks_]
        self._own_schedule = not any(isinstance(c, LRScheduler) for c in callbacks)
        self._validates = any(
            str(getattr(c, "monitor", "")).startswith("valid") or not getattr(c, "on_train", True)
            for c in callbacks[2:]
        )
        return self

    def notify(self, method_name: str, **kwargs: Any) -> None:
        getattr(self, method_name)(self, **kwargs)
        for _, callback in self.callbacks_:
            try:
                getattr(callback, method_name)(self, **kwargs)
            except KeyboardInterrupt:
                if isinstance(callback, EarlyStopping) and callback.misses_ == callback.patience:
                    raise _StopTraining from None
                raise

    def train(self, checkpoint: Checkpoint | None) -> list[dict[str, Any]]:
        """Run the epochs that remain, and return one record an epoch."""
        training = self.training
        rows = np.random.default_rng(training.seed).permutation(len(training.table))
        n_valid = math.ceil(_VALIDATION_SHARE * len(rows)) if self._validates else 0
        datasets = {"dataset_train": rows[n_valid:], "dataset_valid": rows[:n_valid]}
        callbacks = [callback for _, callback in self.callbacks_]
        if saved := checkpoint and checkpoint.load():
            restore_training(training, saved)
        for method in training.methods:
            method.start(training)
        self.notify("on_train_begin", X=training.table, y=training.y)
        if saved:
            self.history.extend({**epoch, "batches": []} for epoch in saved["history"])
            restore_callbacks(training, callbacks, saved)
        epochs = range(len(self.history), training.n_epochs)
        try:
            with tqdm(epochs, unit="epoch", disable=not self.verbose) as bar:
                for epoch in bar:
                    self._run_epoch(epoch, datasets)
                    bar.set_postfix(loss=self.history[-1]["train_loss"], refresh=False)
                    if checkpoint is not None:
                        checkpoint.save(training, self._records(), callbacks)
        except _StopTraining:
            pass
        self.notify("on_train_end", X=training.table, y=training.y)
        for method in training.methods:
            method.finish(training)
        training.project()
        self._check_convergence(self.history[-1]["train_loss"] / _BLOW_UP)
        return self._records()

    def _run_epoch(self, epoch: int, datasets: dict[str, Any]) -> None:
        training = self.training
        training.go_to_epoch(epoch)
        order = training.rng.permutation(datasets["dataset_train"])
        self.notify("on_epoch_begin", **datasets)
        training.module.eval()
        for method in training.methods:
            method.start_epoch(training)
        training.module.train()
        if self.callbacks:
            self.run_single_epoch(self._pairs(order), True, "train", self.train_step)
        else:
            self.history.record("train_loss", self._quiet_epoch(order))
        training.module.eval()
        if self._validates:
            valid = self._pairs(datasets["dataset_valid"])
            self.run_single_epoch(valid, False, "valid", self.validation_step)
        for method in training.methods:
            method.end_epoch(training)
            self.history[-1].update(method.record())
        self.notify("on_epoch_end", **datasets)
        self.history[-1]["batches"] = self.history[-1]["batches"][-1:]  # memory stays flat

    def _pairs(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        return ((batch, batch.y) for batch in self.training.batches(rows))

    def train_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        training = self.training
        if training.stepper is not None:
            return {"loss": torch.tensor(self._step_by_solver(batch[0])), "y_pred": None}
        prepared = training.prepare(batch[0])
        logits = training.backward(prepared)
        parameters = TeeGenerator(self.get_all_learnable_params())
        self.notify("on_grad_computed", named_parameters=parameters, batch=batch, training=True)
        self._descend(self.optimizer_.step)
        loss = training.mean_loss(prepared, logits)
        self._watch(loss.item())
        return {"loss": loss, "y_pred": logits[: len(batch[0])]}

    def _quiet_epoch(self, order: Any) -> float:
        """The same steps when no callback listens: the loss is added up many batches at once."""
        training = self.training
        if training.stepper is not None:
            return float(
                np.mean([self._step_by_solver(batch) for batch in training.batches(order)])
            )
        total, n_rows, batches = 0.0, 0, training.batches(order)
        while some := list(islice(batches, 1 if training.step == 0 else _BATCHES_AT_ONCE)):
            seen = []
            for batch in map(training.prepare, some):
                seen.append((training.backward(batch), batch.y, batch.weight))
                self._descend(self.optimizer_.quick_step)
            logits, y, weight = map(torch.cat, zip(*seen, strict=True))
            loss = training.loss.rows(logits, y).dot(weight).item()
            self._watch(loss / len(y))
            total, n_rows = total + loss, n_rows + len(y)
        return total / n_rows

    def _step_by_solver(self, batch: Any) -> float:
        assert self.training.stepper is not None
        loss = self._descend(partial(self.training.stepper.step, batch, self.training))
        self._watch(loss)
        return loss

    def _descend(self, step: Callable[[], Any]) -> Any:
        if self._own_schedule:
            self.optimizer_.param_groups[0]["lr"] = self.training.schedule.rate_at(
                self.training.step
            )
        result = step()
        self.training.project()
        self.training.step += 1
        return result

    def _watch(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._check_convergence(loss)
        if math.isnan(self._first_loss):
            self._first_loss = loss

    def validation_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        with torch.no_grad():
            logits = self.training.logits(batch[0])
            return {"loss": self.training.mean_loss(batch[0], logits), "y_pred": logits}

    def predict_proba(self, X: Any) -> Any:
        """Class probabilities of the logits that a scoring callback has cached."""
        logits = torch.cat(list(self.forward_iter(X))).cpu()
        if logits.ndim == 1:
            logits = torch.stack([torch.zeros_like(logits), logits], dim=1)
        return logits.softmax(dim=1).numpy()

    def predict(self, X: Any) -> Any:
        return self.predict_proba(X).argmax(axis=1)

    def _check_convergence(self, loss: float) -> None:
        finite = all(p.isfinite().all() for p in self.training.parameters)
        if not finite or not math.isfinite(loss) or loss > max(1, self._first_loss):
            raise ValueError(
                f"Training diverged in epoch {self.training.epoch + 1}: the loss or the weights "
                f"blew up. Lower learning_rate (now {self.lr:g}) or the solver's step sizes; with "
                "your own module, scale its inputs too."
            )

    def _records(self) -> list[dict[str, Any]]:
        return [
            {
                name: value.item() if isinstance(value, np.generic) else value
                for name, value in epoch.items()
                if np.isscalar(value) and not name.endswith(("_best", "_batch_count"))
            }
            for epoch in self.history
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
