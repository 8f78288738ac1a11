"""Parallel work on a cluster of two worker processes, which listen on loopback only."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import dask
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
import sklearn
import torch
from distributed import Client, LocalCluster, WorkerPlugin, get_task_stream
from packaging.version import Version
from sklearn.model_selection import GridSearchCV, KFold
from threadpoolctl import threadpool_info

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator
from skfairdro._cli import fairness, smoothing, wdro
from skfairdro._cli.fairness import Trial
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import fairness_scorer
from skfairdro.model_selection import best_within, fairness_frontier

ACS = load_acs_income("OK")
X, Y, SEX = ACS.data[:1200], ACS.target[:1200], ACS.sensitive["SEX"][:1200]
QUICK = {
    "module": "mlp",
    "hidden_layer_sizes": (8,),
    "max_epochs": 12,
    "learning_rate": 0.05,
    "random_state": 0,
}
UNITS = {"AGEP": 5, "WKHP": 10}


@pytest.fixture(scope="module")
def client(loopback):
    # Lost data that joblib scattered cannot be computed again, so Dask must keep its replicas.
    replicas = {"distributed.scheduler.active-memory-manager.start": False}
    with mock.patch.dict(os.environ), dask.config.set(replicas):
        for library in ("OMP", "MKL", "OPENBLAS"):
            os.environ.pop(f"{library}_NUM_THREADS", None)
        with (
            LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **loopback) as cluster,
            Client(cluster) as client,
        ):
            yield client


@pytest.mark.parametrize("processes", [False, True])
def test_a_cluster_listens_on_loopback_only(loopback, processes):
    with LocalCluster(n_workers=1, processes=processes, **loopback):
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [each for process in family for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@contextmanager
def on_cluster(client, **options):
    client.wait_for_workers(2, timeout=120)
    with get_task_stream(client) as stream, joblib.parallel_config(backend="dask", **options):
        yield
    assert stream.data, "nothing ran on the workers"


@contextmanager
def losing_a_worker(client, folder):
    """The first worker to start a task ends its own process, with that task unfinished."""
    marker = str(folder / "killed")

    class Crash(WorkerPlugin):
        def transition(self, key, start, finish, **details):
            if finish == "executing" and not os.path.exists(marker):
                os.mkdir(marker)  # of two workers that get here at once, one raises
                os._exit(1)

    client.wait_for_workers(2, timeout=120)
    before = set(client.nthreads())
    client.register_plugin(Crash(), name="crash")
    yield
    assert len(before - set(client.nthreads())) == 1
    client.wait_for_workers(2, timeout=120)
    client.unregister_worker_plugin("crash")


def test_workers_use_one_thread_each(client):
    def threads():
        SmoothedClassifier(module=torch.nn.Linear(2, 1), max_epochs=1).fit(np.eye(2), [0, 1])
        return {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}

    with on_cluster(client):
        found = joblib.Parallel(n_jobs=-1)(joblib.delayed(threads)() for _ in range(2))
    assert found == [{1}, {1}]


def test_the_benchmarks_give_the_serial_results(client, tmp_path):
    trials = [Trial(solver, 0, epochs=1) for solver in ("sgd", "auto")]
    task = smoothing.load_task("satimage")
    task = replace(task, X=task.X[::12], y=task.y[::12], n_test=30, gaussian_epochs=2)

    def results(n_jobs):
        runs = fairness.collect(trials, tmp_path / str(n_jobs), n_jobs)
        return (
            pd.DataFrame([run["summary"] for run in runs]).drop(columns="seconds"),
            smoothing.run_tasks([task], 2, [smoothing.BASELINE], n_jobs),
        )

    with on_cluster(client):
        found = results(-1)
    for table, expected in zip(found, results(None), strict=True):
        pd.testing.assert_frame_equal(table, expected, check_exact=True, check_frame_type=False)


def test_the_wdro_benchmark_gives_the_serial_brackets(client):
    function, arguments, options = joblib.delayed(wdro.tightness)(
        "acs", 0, ["product"], module="mlp", hidden_layer_sizes=(), training=None, max_epochs=1
    )
    with on_cluster(client):
        (found,) = joblib.Parallel(n_jobs=-1)([(function, arguments, options)])
    expected = function(*arguments, **options)
    kept = [column for column in expected if "seconds" not in column]
    pd.testing.assert_frame_equal(found[kept], expected[kept], check_exact=True)


def test_a_wrapper_that_was_fitted_on_a_worker_is_the_serial_one(client):
    model = WDROBoundEstimator(ConstrainedNNClassifier(**QUICK), feature_scale=UNITS)
    remote = client.submit(model.fit, X, Y, sensitive_features=SEX).result()
    model.fit(X, Y, sensitive_features=SEX)
    assert (remote.gap_, remote.upper_bound_) == (model.gap_, model.upper_bound_)
    np.testing.assert_array_equal(remote.predict_proba(X), model.predict_proba(X))


def test_certification_survives_a_lost_worker(client, tmp_path):
    model = SmoothedClassifier(feature_scale=UNITS, **QUICK).fit(X, Y)
    accuracy, radii = model.certified_accuracy(X, Y, 0.2, 500), model.certify(X, 500)
    model.set_params(n_jobs=-1)
    with losing_a_worker(client, tmp_path), on_cluster(client):
        assert model.certified_accuracy(X, Y, 0.2, 500) == accuracy
        pd.testing.assert_frame_equal(model.certify(X, 500), radii, check_exact=True)


def test_the_frontier_survives_a_lost_worker(client, tmp_path):
    def frontier(n_jobs):
        model, bounds = ConstrainedNNClassifier(**QUICK), [0.01, 0.1]
        return fairness_frontier(
            model, X, Y, sensitive_features=SEX, bounds=bounds, cv=3, n_jobs=n_jobs
        )

    with losing_a_worker(client, tmp_path), on_cluster(client):
        found = frontier(-1)
    pd.testing.assert_frame_equal(found, frontier(None), check_exact=True)


@pytest.mark.skipif(
    Version(sklearn.__version__) >= Version("1.10"),
    reason="its searches send a record of their own to one worker, and lose it with that worker",
)
def test_a_search_with_replicated_data_survives_a_lost_worker(client, tmp_path):
    folds = [(train.tolist(), test.tolist()) for train, test in KFold(2).split(X)]
    table = X.assign(SEX=SEX)

    def search(n_jobs):
        return GridSearchCV(
            ConstrainedNNClassifier(sensitive_columns="SEX", **QUICK),
            {"bound": [0.01, 0.1]},
            scoring={"accuracy": "accuracy", "fairness": fairness_scorer("demographic_parity")},
            refit=best_within(0.3),
            cv=folds,
            n_jobs=n_jobs,
            error_score="raise",
        ).fit(table, Y)

    with losing_a_worker(client, tmp_path), on_cluster(client, scatter=[table, Y]):
        found = search(-1)
    expected = search(None)
    assert (expected.cv_results_["mean_test_fairness"] < 0).all()
    for column in ("mean_test_accuracy", "mean_test_fairness"):
        np.testing.assert_array_equal(found.cv_results_[column], expected.cv_results_[column])
    np.testing.assert_array_equal(found.predict_proba(X), expected.predict_proba(X))
