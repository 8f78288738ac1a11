"""Plots of certified accuracy, and of the brackets under a shift or another mix of people."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skfairdro._data.containers import check_aligned
from skfairdro._models.stack import bounds_shift, is_smoothed
from skfairdro._utils.text import percent, spoken
from skfairdro._utils.types import Floats, Model
from skfairdro.inspection._plot.base import Display, add_legend, outer_model
from skfairdro.wdro import Certificate, MixCertificate, worst_case_mix

_NAMED_CLASSES = 8


class CertifiedAccuracyDisplay(Display):
    """The share of each class that is right and certified, against the radius.

    Parameters
    ----------
    certificates : DataFrame
        The result of :meth:`~skfairdro.SmoothedClassifier.certify`.
    y : array-like of shape (n_rows,)
        The true labels of those rows.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    lines_ : dict
        Each class's line. With many classes, only the worst few are coloured and named.
    overall_line_ : Matplotlib Line2D

    Examples
    --------
    >>> import pandas as pd
    >>> from skfairdro.inspection import CertifiedAccuracyDisplay
    >>> certificates = pd.DataFrame({"label": ["a", "b", "a"], "radius": [0.5, 0.2, 0.1]})
    >>> display = CertifiedAccuracyDisplay(certificates, ["a", "b", "b"]).plot()
    >>> float(display.lines_["b"].get_ydata()[0])
    0.5
    """

    def __init__(self, certificates: pd.DataFrame, y: Any) -> None:
        self.certificates = certificates
        self.y = y

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the curves. ``style`` goes to the line of each class."""
        y = np.ravel(self.y)
        if len(y) != len(self.certificates):
            raise ValueError(
                f"y has {len(y):,} labels for {len(self.certificates):,} certificates."
            )
        right = self.certificates["label"].to_numpy() == y
        radii = pd.Series(np.where(right, self.certificates["radius"], 0.0))
        by_class = dict(iter(radii.groupby(y)))
        named = set(sorted(by_class, key=lambda label: by_class[label].mean())[:_NAMED_CLASSES])
        ax, self.lines_ = self._axes(ax), {}
        for label, values in by_class.items():
            faint = {} if label in named else {"color": "0.8", "linewidth": 0.8, "zorder": 1}
            self.lines_[label] = _survival(ax, values, **faint | style)
        self.overall_line_ = _survival(ax, radii, color="black", linestyle="--")
        ax.set(xlabel="Radius, in scaled units", ylabel="Certified accuracy", ylim=(0, 1.02))
        ax.set_xlim(left=0)
        shown = [label for label in by_class if label in named]
        add_legend(
            ax,
            [self.overall_line_, *(self.lines_[label] for label in shown)],
            ["all rows", *shown],
            title="Class" if len(shown) == len(by_class) else "Worst classes",
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
        return self

    @classmethod
    def from_estimator(
        cls,
        estimator: Model,
        X: Any,
        y: Any,
        *,
        n_samples: int = 10_000,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Certify the rows with a fitted :class:`~skfairdro.SmoothedClassifier`, and plot."""
        check_is_fitted(estimator)
        check_aligned(X=X, y=y)
        nested = outer_model(estimator, cls, "a SmoothedClassifier", is_smoothed)
        return cls(nested.model.certify(nested.inputs(X), n_samples), y).plot(ax, **style)


def _survival(ax: Any, radii: pd.Series, **style: Any) -> Any:
    """The share of ``radii`` above each value, as steps."""
    ordered = np.sort(radii)
    steps = np.unique([0.0, *ordered])
    above = 1 - ordered.searchsorted(steps, "right") / len(ordered)
    return ax.step(steps, above, where="post", **style)[0]


class BracketDisplay(Display):
    """One quantity of a certificate against the size of the change."""

    def __init__(self, certificate: Certificate | MixCertificate) -> None:
        self.certificate: Any = certificate

    def _curve(self, ax: Any, quantity: str | None, sizes: Any) -> list[Floats]:
        """Set up the axes, and give the sizes in order with the lower and upper end at each."""
        certificate = self.certificate
        known = [q for q in ("loss", "error", "gap") if getattr(certificate, q, None) is not None]
        quantity = known[-1] if quantity is None else quantity
        if quantity not in known:
            raise ValueError(
                f"quantity must be one of {known}; got {quantity!r}. A gap needs "
                "sensitive_features."
            )
        bracket, order = getattr(certificate, quantity), np.argsort(np.ravel(sizes))
        suffix = " gap" if quantity == "gap" else " rate" * (bracket.name == "error")
        self._axes(ax).set_ylabel(f"Worst-case {spoken(bracket.name)}{suffix}")
        return [np.ravel(values)[order] for values in (sizes, bracket.lower, bracket.upper)]


class ShiftCurveDisplay(BracketDisplay):
    """The bracket on the worst loss, error rate or gap, against the radius of the shift.

    Between two radii, the bracket keeps the lower bound of the smaller and the upper bound
    of the larger, which is all that is proved there.

    Parameters
    ----------
    certificate : Certificate
        The result of ``certify`` on a WDRO estimator, for a list of radii.

    Attributes
    ----------
    ax_, figure_ : Matplotlib Axes and Figure
    upper_line_, lower_line_ : Matplotlib Line2D

    Examples
    --------
    >>> from sklearn.datasets import make_classification
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skfairdro import WDROBoundEstimator
    >>> from skfairdro.inspection import ShiftCurveDisplay
    >>> X, y = make_classification(random_state=0)
    >>> model = WDROBoundEstimator(LogisticRegression()).fit(X, y)
    >>> ShiftCurveDisplay.from_estimator(model, X, y, radii=[0, 0.1]).ax_.get_ylabel()
    'Worst-case error rate'
    """

    def plot(
        self, ax: Any = None, *, quantity: str | None = None, name: str | None = None, **style: Any
    ) -> Self:
        """Draw "loss", "error" or "gap": by default the last of these on hand."""
        radii, lower, upper = self._curve(ax, quantity, self.certificate.radius)
        ax, certificate = self.ax_, self.certificate
        (self.upper_line_,) = ax.step(radii, upper, where="pre", **{"marker": "v", **style})
        colour = self.upper_line_.get_color()
        (self.lower_line_,) = ax.step(radii, lower, "^:", where="post", color=colour)
        band = np.repeat(radii, 2)[1:-1], np.repeat(lower[:-1], 2), np.repeat(upper[1:], 2)
        ax.fill_between(*band, color=colour, alpha=0.12, linewidth=0)
        ax.set_xlabel(f"Radius of the shift around {certificate.n_rows:,} rows, in scaled units")
        proved = "proved upper bound" + ("" if np.isfinite(upper).all() else " (infinite)")
        labels = [text if name is None else f"{name}: {text}" for text in (proved, "attained")]
        add_legend(ax, [self.upper_line_, self.lower_line_], labels)
        return self

    @classmethod
    def from_estimator(
        cls,
        estimator: Model,
        X: Any,
        y: Any,
        *,
        radii: Any = None,
        quantity: str | None = None,
        name: str | None = None,
        ax: Any = None,
        **options: Any,
    ) -> Self:
        """Certify a fitted WDRO estimator at ``radii``, by default up to four times its own.

        ``options``, such as ``sensitive_features`` and ``per_group``, go to ``certify``.
        """
        check_is_fitted(estimator)
        nested = outer_model(estimator, cls, "a WDRO estimator", bounds_shift)
        radii = np.linspace(0, 4 * nested.model.radius, 17) if radii is None else radii
        certificate = nested.model.certify(nested.inputs(X), y, radius=radii, **options)
        return cls(certificate).plot(ax, quantity=quantity, name=name)


class MixCurveDisplay(BracketDisplay):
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

    def plot(
        self, ax: Any = None, *, quantity: str | None = None, name: str | None = None, **style: Any
    ) -> Self:
        """Draw "error" or "gap": by default the gap, if there is one. ``name`` labels the line."""
        ratios, lower, upper = self._curve(ax, quantity, self.certificate.ratio)
        ax, certificate = self.ax_, self.certificate
        if name is None:
            columns = ", ".join(map(str, certificate.columns or ()))
            name = f"by {columns}" if columns else "any weights"
        self.upper_line_ = None
        (self.line_,) = ax.plot(ratios, lower, **{"marker": "o", "markersize": 4, **style})
        add_legend(ax, [self.line_], [name])
        if certificate.confidence is not None:
            (self.upper_line_,) = ax.plot(ratios, upper, "v:", color=self.line_.get_color())
            level = percent(certificate.confidence)
            add_legend(ax, [self.upper_line_], [f"{level} bound for the population, any weights"])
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
