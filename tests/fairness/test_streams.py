import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from numpy.testing import assert_allclose
from skorch.callbacks import Callback

from skfairdro import ConstrainedNNClassifier


def stream(X, y, group, chunks, **params):
    model = ConstrainedNNClassifier(batch_size=32, random_state=0, **params)
    for rows in chunks:
        model.partial_fit(X.iloc[rows], y[rows], classes=[0, 1], sensitive_features=group[rows])
    return model


def gap(model, X, y, group):
    return demographic_parity_difference(y, model.predict(X), sensitive_features=group)


@pytest.mark.parametrize(("module", "free_gap"), [("mlp", 0.2), ("curves", 0.17)])
def test_multipliers_carry_across_chunks_too_short_to_settle_them(people, module, free_gap):
    chunks = np.split(np.arange(1200), 4) * 10
    assert gap(stream(*people, chunks, module=module), *people) < 0.12
    assert gap(stream(*people, chunks, module=module, constraint=None), *people) > free_gap


class Moments(Callback):
    def note(self, net, when):
        states = net.optimizer_.state.values()
        net.history.record(when, float(sum(state["exp_avg_sq"].sum() for state in states)))
        net.history.record("steps", max((int(state["step"]) for state in states), default=0))

    def on_epoch_begin(self, net, **_):
        self.note(net, "before")

    def on_epoch_end(self, net, **_):
        self.note(net, "after")


def test_the_optimizer_carries_across_chunks(people):
    history = stream(*people, [np.arange(64)] * 3, constraint=None, callbacks=[Moments()]).history_
    assert history["steps"].tolist() == [2, 4, 6] and history["after"].all()
    assert history["before"].tolist() == [0, *history["after"][:-1]]


@pytest.mark.parametrize("solver", ["auto", "ssl_alm", "primal_dual"])
@pytest.mark.parametrize(
    "constraint", ["equalized_odds", "predictive_parity", "loss_parity", "wasserstein"]
)
def test_chunks_may_lack_a_group_or_a_class(people, constraint, solver):
    X, y, group = people
    lacking = [np.flatnonzero(rows)[:100] for rows in (y == 0, group == "b", y == 1, group == "a")]
    model = stream(
        *people, [*lacking[:2], np.arange(1200), *lacking[2:]], constraint=constraint, solver=solver
    )
    assert np.isnan(model.gap_) and not model.feasible_
    model.partial_fit(X, y, sensitive_features=group)
    assert model.gap_ >= 0 and model.score(X, y) > 0.6


def test_a_chunk_without_a_group_leaves_its_multiplier_alone(people):
    X, y, group = people
    model = stream(*people, [np.arange(1200)])
    before = model._carried["methods"]["Multipliers"]["0/demographic_parity/0"].copy()
    model.partial_fit(X[group == "b"], y[group == "b"], sensitive_features=group[group == "b"])
    assert before.all()
    assert_allclose(model._carried["methods"]["Multipliers"]["0/demographic_parity/0"], before)


def test_the_gap_is_that_of_the_last_chunk_until_the_bound_is_enforced(people):
    X, y, group = people
    model = stream(*people, np.split(np.arange(1200), 3), bound=0.01)
    assert model.gap_ == pytest.approx(gap(model, X[800:], y[800:], group[800:]))
    assert gap(model, *people) > 0.01
    model.enforce_bound(X, y, sensitive_features=group)
    assert model.feasible_ and model.gap_ == pytest.approx(gap(model, *people))
    assert model.gap_ <= 0.01


def test_levels_that_a_dtype_declares_are_learnt_when_they_come(people):
    X, _, group = people
    X["job"] = X["job"].astype("category")
    y = (X["job"] == "nurse").to_numpy() * 1
    chunks = [np.flatnonzero(X["job"] == "clerk"), *[np.arange(1200)] * 4]
    assert stream(X, y, group, chunks, constraint=None).score(X, y) == 1


def test_a_label_that_was_not_declared_is_refused(people):
    X, y, group = people
    with pytest.raises(ValueError, match=r"labels \[2\]"):
        stream(*people, [np.arange(100)]).partial_fit(X, pd.Series(y + 1), sensitive_features=group)
