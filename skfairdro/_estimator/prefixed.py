"""skorch's prefixed parameters, such as ``module__width``. Each is an attribute, as in skorch."""

import functools
import inspect
from typing import Any, Self, TypeVar

from skorch.callbacks import InputShapeSetter
from torch import nn

from skfairdro._data.encoder import EncodedTable
from skfairdro._models.modules import seeded_globally
from skfairdro._models.stack import DescribedModel
from skfairdro._training.callbacks import (
    Named,
    callback_parameters,
    check_callbacks,
    configured_callbacks,
    named_callbacks,
)
from skfairdro._training.checkpoint import as_plain
from skfairdro._utils.refusals import refuse
from skfairdro.networks._build import build_module, builds_module

Kind = TypeVar("Kind", bound=type)
_PREFIXES = "module__", "optimizer__", "callbacks__"
_NO_LOADER = "There is no DataLoader to set up. The rows of a step are set by batch_size."
_INSTEAD_OF_SKORCH = {
    "lr": "Use learning_rate.",
    "criterion": "It takes no torch loss, as it computes its own.",
    "train_split": "There is none to set: a tenth of the rows is held out if a callback needs it.",
    "iterator_train": _NO_LOADER,
    "iterator_valid": _NO_LOADER,
}


def accepting_prefixed(kind: Kind) -> Kind:
    """Let a constructor take prefixed parameters too. Its signature stays as it is."""
    plain = kind.__init__  # type: ignore[misc]

    @functools.wraps(plain)
    def __init__(self: Any, *args: Any, **params: Any) -> None:
        _refuse_skorch_names(self, params, TypeError)
        prefixed = _take_prefixed(params)
        plain(self, *args, **params)
        vars(self).update(prefixed)

    kind.__init__ = __init__  # type: ignore[misc]
    return kind


def _refuse_skorch_names(model: object, params: dict[str, Any], error: type[Exception]) -> None:
    """Say what stands for a parameter of skorch's. ``error`` is what any unknown name raises."""
    for name in params:
        owner, kind = name.partition("__")[0], type(model)
        if owner in _INSTEAD_OF_SKORCH and owner not in inspect.signature(kind).parameters:
            raise error(
                f"{name} is a parameter of skorch, and not of {kind.__name__}. "
                f"{_INSTEAD_OF_SKORCH[owner]}"
            )


def _take_prefixed(params: dict[str, Any]) -> dict[str, Any]:
    return {name: params.pop(name) for name in sorted(params) if name.startswith(_PREFIXES)}


class PrefixedParameters(DescribedModel):
    """Lists and sets prefixed parameters, and builds a fit's module and callbacks with them."""

    module: Any
    optimizer: Any
    callbacks: Any
    _recipe: Any = None  # how the user's module was built, if it was given as a class

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, with those such as ``module__width`` that have been set.

        Parameters
        ----------
        deep : bool, default=True
            Also list those of each callback, and of ``estimator`` and ``solver``.

        Returns
        -------
        dict
        """
        listed = self._of_callbacks() if deep else {}
        return super().get_params(deep) | listed | _take_prefixed(dict(vars(self)))

    def set_params(self, **params: Any) -> Self:
        """Set parameters, among them ``module__*``, ``optimizer__*`` and ``callbacks__name__*``.

        Those are forgotten when ``module`` is set to a name or an instance, ``optimizer`` to None,
        or ``callbacks`` to a list without that name.

        Parameters
        ----------
        **params : dict
            The parameters to set.

        Returns
        -------
        self
        """
        _refuse_skorch_names(self, params, ValueError)
        prefixed = _take_prefixed(params)
        super().set_params(**params)
        for name in _take_prefixed(dict(vars(self))):
            if name.partition("__")[0] in params and not self._still_applies(name):
                delattr(self, name)
        for name, value in prefixed.items():
            listed = self._of_callbacks()
            if name in vars(self) or name not in listed or listed[name] is not value:
                setattr(self, name, value)
        return self

    def _settings(self, owner: str) -> dict[str, Any]:
        """The parameters that were set for ``owner``, without their prefix."""
        prefix = f"{owner}__"
        return {k.removeprefix(prefix): v for k, v in vars(self).items() if k.startswith(prefix)}

    def _of_callbacks(self) -> dict[str, Any]:
        return callback_parameters(self.callbacks, self._settings("callbacks"))

    def _still_applies(self, name: str) -> bool:
        owner, part, *rest = name.split("__")
        if owner == "callbacks":
            return bool(rest) and part in dict(named_callbacks(self.callbacks))
        return builds_module(self.module) if owner == "module" else self.optimizer is not None

    def _check_prefixed(self) -> None:
        """Refuse a prefixed parameter that nothing would take."""
        callbacks = [name for name, _ in named_callbacks(self.callbacks)]
        for name in _take_prefixed(dict(vars(self))):
            owner, part, *_ = name.split("__")
            if name.endswith("_"):
                raise ValueError(f"{name} ends in _, which marks what a fit has learnt. Rename it.")
            if owner == "module" and not builds_module(self.module):
                given = repr(self.module) if isinstance(self.module, str) else "an instance"
                raise ValueError(
                    f"{name} goes to the constructor of module, which is {given} and not a class. "
                    "Pass your module's class. A built-in net takes hidden_layer_sizes."
                )
            if owner == "callbacks" and part not in callbacks:
                raise ValueError(
                    f"{name} names no callback; their names are {callbacks}. To name one, put the "
                    "pair (name, callback) in callbacks."
                )

    def _own_module(self, table: EncodedTable, n_classes: int, seed: int) -> nn.Module:
        """The user's module. A class is built for the table, with weights that follow the seed."""
        if not builds_module(self.module):
            return self.module
        self._recipe, rows = self._present_recipe, table.batch([0, 0]).dense()
        setters = [each for _, each in self._callbacks() if isinstance(each, InputShapeSetter)]
        settings = self._settings("module") | {s.param_name: s.get_input_dim(rows) for s in setters}
        with seeded_globally(seed):
            return build_module(self.module, settings, rows.shape[1], n_classes)

    @property
    def _present_recipe(self) -> Any:
        recipe = self.module, self._settings("module")
        return as_plain(recipe, depth=8) if builds_module(self.module) else None

    def _callbacks(self) -> Named:
        return configured_callbacks(self.callbacks, self._settings("callbacks"))

    def _callbacks_for(self, module: nn.Module, stream: bool) -> Named:
        """Those that the loop runs. An ``InputShapeSetter`` has done its work by then."""
        given = self._callbacks()
        check_callbacks(given, module, stream, resumes=self.checkpoint is not None)
        kept = [pair for pair in given if not isinstance(pair[1], InputShapeSetter)]
        if len(kept) < len(given) and not builds_module(self.module):
            refuse("InputShapeSetter", "a module that is no class")
        return kept
