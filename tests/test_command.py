import re

import pytest

from skfairdro.__main__ import main


def test_the_demo_keeps_its_bound_in_all_three_models_and_writes_a_report(tmp_path, capsys):
    main(["demo", "--bound", "0.03", "--output", str(tmp_path)])
    output = capsys.readouterr().out
    gaps = dict(re.findall(r"^ +(unconstrained|fair[a-z ]*?) +(0\.\d+)", output, re.MULTILINE))
    assert float(gaps.pop("unconstrained")) > 0.1
    assert len(gaps) == 3 and all(float(gap) <= 0.03 for gap in gaps.values())
    now, worst = re.findall(r"^ +gap +(0\.\d+) +(0\.\d+)$", output, re.MULTILINE)[-1]
    assert float(now) < float(worst) and "Among women" in output
    assert str(tmp_path / "report.html") in output
    assert "women" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_bad_argument_is_one_line_and_no_traceback(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["demo", "--bound", "5"])
    assert capsys.readouterr().err.startswith("skfairdro: bound=5 is above 1")
