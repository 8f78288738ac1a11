"""Adding a section to the report takes one file, and one line in ``SECTIONS``."""

import pickle

import pandas as pd

from skfairdro import audit
from skfairdro.inspection._audit.layout import Block, tabulate
from skfairdro.inspection._audit.section import Section
from skfairdro.inspection._audit.sections import SECTIONS


def compute(audit):
    missing = pd.DataFrame(audit.inputs.X).isna().mean()
    return {"missing": missing.rename_axis("column").to_frame("share")}


def findings(report):
    shares = report.details["missing"]["share"]
    yield f"Column “{shares.idxmax()}” is missing in {shares.max():.0%} of the rows."


def show(report):
    if (table := report.details.get("missing")) is not None:
        yield Block(
            "Missing cells", ["By column."], [tabulate(table, "column", table.index, table)]
        )


MISSING = Section(compute, lambda audit: audit.inputs.X is not None, findings=findings, show=show)


def test_a_new_section_is_computed_worded_shown_and_saved():
    X = pd.DataFrame({"age": [30, None] * 10, "hours": 40})
    logged = {"y_pred": [0, 1] * 10, "sensitive_features": ["f"] * 10 + ["m"] * 10}
    SECTIONS.append(MISSING)
    try:
        report = pickle.loads(pickle.dumps(audit(X=X, **logged)))
        assert report.findings[-1] == "Column “age” is missing in 50% of the rows."
        assert report.to_dict()["details"]["missing"][0] == {"column": "age", "share": 0.5}
        assert "Missing cells" in str(report) and "<h2>Missing cells</h2>" in report.to_html()
        assert "Missing cells" not in str(audit(**logged))
    finally:
        SECTIONS.remove(MISSING)
    assert "is missing in 50%" in str(report)  # a saved report needs none of the section's code
