"""The private skorch net that runs the epochs and the user's callbacks."""

import copy
import math
from collections.abc import Callable, Iterator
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

from skfairdro._engine._checkpoint import Checkpoint
from skfairdro._engine._optimizer import AdamW
from skfairdro._engine._run import Run

_VALIDATION_SHARE = 0.1
_BLOW_UP = 1e4
_BATCHES_AT_ONCE = 16


class _StopTraining(Exception):
    """``EarlyStopping`` has run out of patience."""


class Net(ClassifierMixin, NeuralNet):
    """Trains the module of a ``Run``.

    Callbacks see a batch as the pair ``(Batch, y)``. Unlike skorch's own loop, this one lets
    Ctrl-C through.
    """

    def __init__(self, run: Run, weight_decay: float, callbacks: Any, verbose: int) -> None:
        super().__init__(
            run.module,
            criterion=torch.nn.Identity,
            max_epochs=run.n_epochs,
            batch_size=run.batch_size,
            lr=run.schedule.learning_rate,
            callbacks=copy.deepcopy(callbacks),
            device=None,
            verbose=verbose,
        )
        self.run = run
        self.weight_decay = weight_decay
        self.classes_ = np.arange(run.n_classes)
        self._first_loss = math.nan

    def get_default_callbacks(self) -> list[Any]:
        if not self.callbacks:
            return []
        return [
            ("train_loss", PassthroughScoring("train_loss", on_train=True)),
            ("valid_loss", PassthroughScoring("valid_loss")),
        ]

    def initialize_optimizer(self, triggered_directly: Any = None) -> "Net":
        self.optimizer_ = AdamW(self.run.parameters, self.lr, self.weight_decay)
        self.run.optimizer = self.optimizer_
        return self

    def initialize_callbacks(self) -> "Net":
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
        run = self.run
        rows = np.random.default_rng(run.seed).permutation(len(run.table))
        n_valid = math.ceil(_VALIDATION_SHARE * len(rows)) if self._validates else 0
        datasets = {"dataset_train": rows[n_valid:], "dataset_valid": rows[:n_valid]}
        if checkpoint is not None:
            self.history.extend(checkpoint.restore(run))
        for method in run.methods:
            method.start(run)
        self.notify("on_train_begin", X=run.table, y=run.y)
        epochs = range(len(self.history), run.n_epochs)
        try:
            with tqdm(epochs, unit="epoch", disable=not self.verbose) as bar:
                for epoch in bar:
                    self._run_epoch(epoch, datasets)
                    bar.set_postfix(loss=self.history[-1]["train_loss"], refresh=False)
                    if checkpoint is not None:
                        checkpoint.save(run, self._records())
        except _StopTraining:
            pass
        self.notify("on_train_end", X=run.table, y=run.y)
        for method in run.methods:
            method.finish(run)
        self._check_convergence(self.history[-1]["train_loss"] / _BLOW_UP)
        return self._records()

    def _run_epoch(self, epoch: int, datasets: dict[str, Any]) -> None:
        run = self.run
        run.go_to_epoch(epoch)
        order = run.rng.permutation(datasets["dataset_train"])
        self.notify("on_epoch_begin", **datasets)
        run.module.eval()
        for method in run.methods:
            method.start_epoch(run)
        run.module.train()
        if self.callbacks:
            self.run_single_epoch(self._pairs(order), True, "train", self.train_step)
        else:
            self.history.record("train_loss", self._quiet_epoch(order))
        run.module.eval()
        if self._validates:
            valid = self._pairs(datasets["dataset_valid"])
            self.run_single_epoch(valid, False, "valid", self.validation_step)
        for method in run.methods:
            method.end_epoch(run)
            self.history[-1].update(method.record())
        self.notify("on_epoch_end", **datasets)
        self.history[-1]["batches"] = self.history[-1]["batches"][-1:]  # memory stays flat

    def _pairs(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        return ((batch, batch.y) for batch in self.run.batches(rows))

    def train_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        run = self.run
        if run.stepper is not None:
            return {"loss": torch.tensor(self._step_by_solver(batch[0])), "y_pred": None}
        prepared = run.prepare(batch[0])
        logits = run.backward(prepared)
        parameters = TeeGenerator(self.get_all_learnable_params())
        self.notify("on_grad_computed", named_parameters=parameters, batch=batch, training=True)
        self._descend(self.optimizer_.step)
        loss = run.mean_loss(prepared, logits)
        self._watch(loss.item())
        return {"loss": loss, "y_pred": logits[: len(batch[0])]}

    def _quiet_epoch(self, order: Any) -> float:
        """The same steps when no callback listens: the loss is added up many batches at once."""
        run = self.run
        step = self.optimizer_.quick_step if run.by_hand else self.optimizer_.step
        if run.stepper is not None:
            return float(np.mean([self._step_by_solver(batch) for batch in run.batches(order)]))
        total, n_rows, batches = 0.0, 0, run.batches(order)
        while some := list(islice(batches, 1 if run.step == 0 else _BATCHES_AT_ONCE)):
            seen = []
            for batch in map(run.prepare, some):
                seen.append((run.backward(batch), batch.y, batch.weight))
                self._descend(step)
            logits, y, weight = map(torch.cat, zip(*seen, strict=True))
            loss = run.loss.rows(logits, y).dot(weight).item()
            self._watch(loss / len(y))
            total, n_rows = total + loss, n_rows + len(y)
        return total / n_rows

    def _step_by_solver(self, batch: Any) -> float:
        assert self.run.stepper is not None
        loss = self._descend(partial(self.run.stepper.step, batch, self.run))
        self._watch(loss)
        return loss

    def _descend(self, step: Callable[[], Any]) -> Any:
        if self._own_schedule:
            self.optimizer_.param_groups[0]["lr"] = self.run.schedule.rate_at(self.run.step)
        result = step()
        self.run.step += 1
        return result

    def _watch(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._check_convergence(loss)
        if math.isnan(self._first_loss):
            self._first_loss = loss

    def validation_step(self, batch: Any, **fit_params: Any) -> dict[str, Any]:
        with torch.no_grad():
            logits = self.run.logits(batch[0])
            return {"loss": self.run.mean_loss(batch[0], logits), "y_pred": logits}

    def predict_proba(self, X: Any) -> Any:
        """Class probabilities of the logits that a scoring callback has cached."""
        logits = torch.cat(list(self.forward_iter(X))).cpu()
        if logits.ndim == 1:
            logits = torch.stack([torch.zeros_like(logits), logits], dim=1)
        return logits.softmax(dim=1).numpy()

    def predict(self, X: Any) -> Any:
        return self.predict_proba(X).argmax(axis=1)

    def _check_convergence(self, loss: float) -> None:
        finite = all(p.isfinite().all() for p in self.run.parameters)
        if not finite or not math.isfinite(loss) or loss > max(1, self._first_loss):
            raise ValueError(
                f"Training diverged in epoch {self.run.epoch + 1}: the loss or the weights blew "
                f"up. Lower learning_rate (now {self.lr:g}) or the solver's step sizes; with your "
                "own module, scale its inputs too."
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
