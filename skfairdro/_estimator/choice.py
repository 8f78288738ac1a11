"""Which net a fit trains: the one rule for ``module``, ``hidden_layer_sizes`` and monotony."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from skfairdro._data.encoder import ColumnEncoder
from skfairdro._data.names import positions_of
from skfairdro._models.net import FittedNet
from skfairdro._utils.types import Indices
from skfairdro._utils.validation import NONE, instance
from skfairdro.networks import TabularNet
from skfairdro.networks._build import ARCHITECTURES

MONOTONIC_CST = NONE | instance(
    (Mapping, pd.Series, list, tuple, np.ndarray), "a dict of signs by column, or an array of them"
)


@dataclass(frozen=True)
class NetChoice:
    """The parameters that choose a net. ``sizes`` is None for ``"auto"``."""

    module: Any
    sizes: list[int] | None
    has_callbacks: bool
    monotonic_cst: Any

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "NetChoice":
        sizes = parameters["hidden_layer_sizes"]
        return cls(
            parameters["module"],
            None if isinstance(sizes, str) else np.atleast_1d(sizes).tolist(),
            bool(parameters["callbacks"]),
            parameters.get("monotonic_cst"),
        )

    def architecture(self, robust: bool) -> str | None:
        """The name of the built-in net; None for the user's module.

        ``"auto"`` means curves, unless layer sizes or callbacks are set or a wrapper trains for
        robustness: those were made for the plain net. Only curves can keep ``monotonic_cst``.
        """
        if self.module != "auto":
            return self.module if isinstance(self.module, str) else None
        plain = self.sizes is not None or self.has_callbacks or robust
        return "mlp" if plain and self.monotonic_cst is None else "curves"

    def signs(self, name: str | None, encoder: ColumnEncoder, n_classes: int) -> Indices:
        """The sign that ``monotonic_cst`` gives each numeric column, if the net can keep it."""
        signs = _signs_by_position(self.monotonic_cst, encoder)
        if signs.any() and not (name and ARCHITECTURES[name].keeps_signs):
            used = f"module={name!r}" if name else "your own module"
            raise ValueError(f"monotonic_cst cannot apply to {used}. Use module='curves'.")
        if signs.any() and n_classes > 2:
            raise ValueError(f"monotonic_cst needs two classes, and y has {n_classes}.")
        for position in encoder.categorical:
            if signs[position]:
                raise ValueError(
                    f"monotonic_cst names {encoder.names[position]!r}, which is categorical and "
                    "has no order. Code its levels as numbers in their order, or leave it out."
                )
        return signs[encoder.numeric]

    def check_continues(self, net: FittedNet) -> None:
        """Refuse to resume a net that is no longer the one asked for. Any suits ``"auto"``."""
        spec = net.module.spec if isinstance(net.module, TabularNet) else None
        same = isinstance(self.module, nn.Module)
        if spec is not None:
            same = self.module in ("auto", spec["name"])
            same &= self.sizes in (None, spec["hidden_layer_sizes"])
        signs = self.signs(spec["name"] if spec else None, net.encoder, net.n_classes)
        asked = {j: signs[j] for j in np.flatnonzero(signs).tolist()}
        if not same or asked != net.architecture.monotone:
            changed = "monotonic_cst" if same else "module or hidden_layer_sizes"
            raise ValueError(
                f"{changed} has changed since the fit that this one continues. Fit once with "
                "warm_start=False to start afresh."
            )


def _signs_by_position(given: Any, encoder: ColumnEncoder) -> Indices:
    signs = np.zeros(len(encoder.names), dtype=np.intp)
    if given is None:
        return signs
    if isinstance(given, Mapping | pd.Series):
        pairs = [
            (positions_of([c], encoder.names, "monotonic_cst")[0], s) for c, s in given.items()
        ]
    elif np.shape(np.array(given, dtype=object)) == signs.shape:
        pairs = list(enumerate(np.array(given, dtype=object)))
    else:
        raise ValueError(
            f"monotonic_cst needs a sign for each of the {len(signs)} columns of X, sensitive ones "
            f"included, and has the shape {np.shape(np.array(given, dtype=object))}. A dict by "
            "column name is easier."
        )
    for position, sign in pairs:
        if not np.isscalar(sign) or sign not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst gives {encoder.names[position]!r} the sign {sign!r}; a sign is "
                "1 (increasing), -1 (decreasing) or 0 (free)."
            )
        signs[position] = sign
    return signs
