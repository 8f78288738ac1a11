"""The time of worst_case_mix on the national table, beside that of the model's predict."""

from functools import partial

import pandas as pd
from _common import fastest, load_national, parser, report

from skfairdro import ConstrainedNNClassifier
from skfairdro.wdro import worst_case_mix

args = parser(__doc__).parse_args()
X, y, sensitive = load_national(args.data)
sex, cells = sensitive["SEX"], ["AGEP", "WKHP", "SCHL"]
model = ConstrainedNNClassifier(bound=0.02, margin=None, random_state=0)
model.fit(X[::20], y[::20], sensitive_features=sex[::20])
mix = partial(worst_case_mix, model, X, y, sensitive_features=sex)
jobs = {
    "`predict` alone": partial(model.predict, X),
    "any weights, parity by sex": mix,
    "the same with `confidence=0.95`": partial(mix, confidence=0.95),
    "cells of age, hours and schooling": partial(mix, columns=cells),
    "the same for equalized odds by state and sex": partial(
        mix,
        columns=cells,
        constraint="equalized_odds",
        sensitive_features=sensitive[["STATE", "SEX"]],
    ),
    "cells of all eight columns, equalized odds by sex": partial(
        mix, columns=list(X), constraint="equalized_odds"
    ),
}
times = fastest(jobs, 2)
report(args.output, "wdro_mix_speed", pd.DataFrame({"call": times.index, "seconds": times}), ".2f")
