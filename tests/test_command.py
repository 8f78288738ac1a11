import re

import pytest

from skfairdro.__main__ import main


def percentages(output, row):
    """The figures of the last table row with that name."""
    line = re.findall(rf"^ +{row}((?: +[\d.]+%)+)$", output, re.MULTILINE)[-1]
    return [float(figure.removesuffix("%")) for figure in line.split()]


def test_the_demo_corrects_an_incumbent_explains_certifies_and_reports(tmp_path, capsys):
    main(["demo", "--bound", "0.03", "--output", str(tmp_path), "--plot"])
    output = capsys.readouterr().out
    prose = " ".join(output.split())
    assert re.findall(r"^(\d)\. ", output, re.MULTILINE) == list("12345")

    men, women, gap, ratio, accuracy = percentages(output, "incumbent")
    assert gap == pytest.approx(men - women, abs=0.11) and ratio < 80
    *_, fair_gap, fair_ratio, fair_accuracy = percentages(output, "alternative")
    assert fair_gap < gap / 2 and fair_ratio > 80 and fair_accuracy > accuracy - 3
    both = re.search(
        r"gap is ([\d.]+)%, and .* new people is ([\d.]+)%, so the bound is met", prose
    )
    assert max(map(float, both.groups())) <= 3

    assert re.search(r"those approved: (years of|weekly hours|occupation)", prose)
    proved = float(re.search(r"no change smaller than ([\d.]+) mistakes", prose)[1])
    moves = re.findall(r"(experience|hours) from (\d+) to (\d+)", prose)
    units = {"experience": 2, "hours": 5}
    found = sum(abs(int(new) - int(old)) / units[name] for name, old, new in moves)
    assert 0 < proved <= found + 1e-9
    for row in ("wrong decisions", "gap"):
        now, worst, limit = percentages(output, row)
        assert now < worst <= limit < 100

    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(word in report for word in ("Loan approvals", "approved", "women", "baseline"))
    assert str(tmp_path / "report.html") in output
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_argument_is_one_line_and_no_traceback(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["demo", "--bound", "5", "--output", str(tmp_path)])
    assert capsys.readouterr().err.startswith("skfairdro: bound=5 is above 1")
