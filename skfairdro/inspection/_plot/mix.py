"""The plot of the worst error or gap against how far the mix of people changes."""

from typing import Any, Self

import numpy as np

from skfairdro._utils.text import percent, spoken
from skfairdro._utils.types import Model
from skfairdro.inspection._plot.base import Display, add_legend
from skfairdro.wdro import MixCertificate, worst_case_mix


class MixCurveDisplay(Display):
    """The worst error or gap under another mix of people, against the ratio.

    The values are exact at the markers, and the lines only join them.

    Parameters
    ----------
    certificate : MixCertificate
        The result of :func:`~skfairdro.wdro.worst_case_mix`, for a list of ratios.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    line_ : Matplotlib Line2D
        The worst case on the rows.
    upper_line_ : Matplotlib Line2D or None
        With ``confidence``, the bound for the population.

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skfairdro.inspection import MixCurveDisplay
    >>> X, y = make_classification(random_state=0)
    >>> MixCurveDisplay.from_estimator(LogisticRegression().fit(X, y), X, y).ax_.get_ylabel()
    'Worst-case error rate'
    """

    def __init__(self, certificate: MixCertificate) -> None:
        self.certificate = certificate

    def plot(
        self, ax: Any = None, *, quantity: str | None = None, name: str | None = None, **style: Any
    ) -> Self:
        """Draw "error" or "gap": by default the gap, if there is one. ``name`` labels the line."""
        certificate = self.certificate
        known = [q for q in ("error", "gap") if getattr(certificate, q) is not None]
        quantity = known[-1] if quantity is None else quantity
        if quantity not in known:
            raise ValueError(
                f"quantity must be one of {known}; got {quantity!r}. A gap needs "
                "sensitive_features."
            )
        bracket, order = getattr(certificate, quantity), np.argsort(np.ravel(certificate.ratio))
        ratios, lower, upper = (
            np.ravel(values)[order] for values in (certificate.ratio, bracket.lower, bracket.upper)
        )
        if name is None:
            columns = ", ".join(map(str, certificate.columns or ()))
            name = f"by {columns}" if columns else "any weights"
        ax, self.upper_line_ = self._axes(ax), None
        (self.line_,) = ax.plot(ratios, lower, **{"marker": "o", "markersize": 4, **style})
        add_legend(ax, [self.line_], [name])
        if certificate.confidence is not None:
            (self.upper_line_,) = ax.plot(ratios, upper, "v:", color=self.line_.get_color())
            level = percent(certificate.confidence)
            add_legend(ax, [self.upper_line_], [f"{level} bound for the population, any weights"])
        suffix = " gap" if quantity == "gap" else " rate" * (bracket.name == "error")
        ax.set_ylabel(f"Worst-case {spoken(bracket.name)}{suffix}")
        ax.set_xlabel("Ratio by which people may become more or less common")
        return self

    @classmethod
    def from_estimator(
        cls,
        estimator: Model,
        X: Any,
        y: Any,
        *,
        ratios: Any = None,
        quantity: str | None = None,
        name: str | None = None,
        ax: Any = None,
        **options: Any,
    ) -> Self:
        """Find the worst case of any fitted model at ``ratios``, by default from 1 to 2.

        ``options``, such as ``sensitive_features`` and ``columns``, go to ``worst_case_mix``.
        """
        ratios = np.linspace(1, 2, 11) if ratios is None else ratios
        certificate = worst_case_mix(estimator, X, y, ratio=ratios, **options)
        return cls(certificate).plot(ax, quantity=quantity, name=name)
