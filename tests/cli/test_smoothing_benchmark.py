import pandas as pd
import pytest
from sklearn.datasets import make_blobs

from skfairdro.__main__ import main
from skfairdro._cli import smoothing

COMMAND = ["benchmark", "smoothing"]


def test_the_command_writes_a_summary_that_follows_from_its_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    X, y = make_blobs(180, cluster_std=3, random_state=0)
    task = smoothing.Task("letter", X, y, 60, 0.25, 60, (8,), tuning_epochs=2)
    monkeypatch.setattr(smoothing, "load_task", lambda name: task)
    main([*COMMAND, "--datasets", "letter", "--seeds", "2", "--output", str(tmp_path)])
    runs = pd.read_csv(tmp_path / "smoothing_runs.csv").query("radius == 0.25")
    summary = pd.read_csv(tmp_path / "smoothing_summary.csv", index_col="recipe")
    worst = 100 * runs.groupby("recipe")["worst_class_accuracy"].mean()[list(smoothing.RECIPES)]
    assert summary["worst class"].tolist() == pytest.approx(worst.tolist())
    assert summary["worst class change"].tolist() == pytest.approx(list(worst - worst["Gaussian"]))
    assert (tmp_path / "smoothing.png").read_bytes().startswith(b"\x89PNG")
    assert "reweighting + SmoothAdv" in capsys.readouterr().out


def test_no_seeds_are_refused(capsys):
    with pytest.raises(SystemExit):
        main([*COMMAND, "--seeds", "0"])
    assert "at least 1" in capsys.readouterr().err
