import joblib
import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from sklearn.metrics import log_loss

from skfairdro.__main__ import main
from skfairdro._cli import fairness
from skfairdro._cli.fairness import Trial, build_model, load_rows, run_trial, summarise, write_plots
from skfairdro._cli.shared import Options

QUICK = {"settings": "default", "epochs": 1}


def parse(*words):
    parser = Options()
    fairness.add_arguments(parser)
    return parser.parse_args([str(word) for word in words])


def test_no_arguments_plan_the_papers_experiment():
    trials = fairness.plan(parse())
    assert len(trials) == 7 * 10
    assert {(t.state, t.criterion, t.bound, t.attribute) for t in trials} == {
        ("OK", "loss_parity", 0.005, "race")
    }
    train, test = load_rows(trials[0])
    assert train.X.shape == (14_333, 9)
    assert pd.Series(test.groups).value_counts().to_dict() == {"White": 2670, "non-White": 914}


def test_intersections_withhold_each_of_their_columns():
    train, _ = load_rows(Trial("auto", 0, attribute="marital+age", state="CO"))
    assert train.X.shape[1] == 8
    assert len(set(train.groups)) == 5 * 4


@pytest.mark.filterwarnings("ignore")
def test_figures_are_those_of_a_plain_fit():
    trial = Trial("alm", 0, **QUICK)
    summary, (train, test) = run_trial(trial)["summary"], load_rows(trial)
    model = build_model(trial).fit(train.X, train.y, sensitive_features=train.groups)
    white = test.groups == "White"
    losses = [log_loss(test.y[i], model.predict_proba(test.X[i])) for i in (white, ~white)]
    parity = demographic_parity_difference(test.y, model.predict(test.X), sensitive_features=white)
    assert summary["Ind"] == pytest.approx(parity)
    assert summary["Ina"] == pytest.approx(1 - model.score(test.X, test.y))
    assert summary["test_gap"] == pytest.approx(np.ptp(losses))
    assert summary["train_gap"] == pytest.approx(model.gap_)


def test_writes_tables_and_plots_and_resumes(tmp_path, capsys, monkeypatch):
    words = ["--solvers", "alm", "--settings", "default", "--epochs", 1, "--output", tmp_path]
    main(["benchmark", "fairness", *map(str, words), "--seeds", "1"])
    fitted = []
    monkeypatch.setattr(fairness, "run_trial", lambda t: fitted.append(t.seed) or run_trial(t))
    main(["benchmark", "fairness", *map(str, words), "--seeds", "2"])
    assert fitted == [1]
    errors = pd.read_csv(tmp_path / "runs.csv")["Ina"]
    assert f"{errors.mean():.3f} ({errors.std():.3f})" in capsys.readouterr().out
    assert {path.name.split("_")[0] for path in tmp_path.glob("*.png")} == {"progress", "scores"}


@pytest.mark.parametrize("settings", ["paper", "default"])
def test_sweep_changes_one_setting_at_a_time(settings):
    trials = fairness.plan(
        parse("--sweep", "--seeds", 1, "--settings", settings, "--solvers", *fairness.METHODS)
    )
    plain = {t.solver: build_model(t).get_params() for t in trials if not t.swept}
    assert {t.solver for t in trials if t.swept} == set(plain)
    for trial in trials:
        settings = build_model(trial).get_params()
        changed = [k for k, v in plain[trial.solver].items() if k != "solver" and settings[k] != v]
        assert len(changed) == bool(trial.swept)


@pytest.mark.parametrize("factors", [[1e9], [1e9, 0.3]])
def test_a_diverging_run_is_a_result(tmp_path, factors):
    results = [run_trial(Trial("alm", 0, swept="solver__tau", factor=f, **QUICK)) for f in factors]
    table = summarise(pd.DataFrame([result["summary"] for result in results]))
    write_plots(results, tmp_path)
    assert table["diverged"].tolist() == [1, 0][: len(factors)]
    assert len(list(tmp_path.glob("sweep*.png"))) == 1


def test_dask_gives_the_serial_results(tmp_path, loopback):
    distributed = pytest.importorskip("distributed")
    trials = [Trial("primal_dual", seed, **QUICK) for seed in range(2)]
    serial = fairness.collect(trials, tmp_path / "serial", None)
    options = {"processes": False, "n_workers": 2, "threads_per_worker": 1}
    with distributed.Client(**loopback, **options), joblib.parallel_config("dask"):
        spread = fairness.collect(trials, tmp_path / "dask", 2)
    assert [r["histograms"] for r in spread] == [r["histograms"] for r in serial]


@pytest.mark.parametrize("words", [["--attributes", "height"], ["--seeds", 0], ["--bounds", -1]])
def test_bad_options_are_refused_by_name(words, capsys):
    with pytest.raises(SystemExit):
        parse(*words)
    assert f"argument {words[0]}: must be" in capsys.readouterr().err
