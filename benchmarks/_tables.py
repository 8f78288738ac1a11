"""The tables on which accuracy is compared with boosting, and the LightGBM recipes."""

import lightgbm
import numpy as np
import pandas as pd
from _common import ACS_CATEGORIES, read
from sklearn.model_selection import train_test_split

MOST_ROWS = 50_000
COVERAGE_CATEGORIES = [
    "MAR",
    "DIS",
    "ESP",
    "CIT",
    "MIG",
    "MIL",
    "ANC",
    "NATIVITY",
    "DEAR",
    "DEYE",
    "DREM",
    "ESR",
    "FER",
]
COMPAS = [
    "age",
    "sex",
    "juv_fel_count",
    "juv_misd_count",
    "juv_other_count",
    "priors_count",
    "c_charge_degree",
]

# The file, the favourable or predicted outcome, the two groups, and the columns to drop.
TABLES = {
    "Adult": ("adult", "income == '>50K'", "sex == 'Male'", "income sex race split fnlwgt"),
    "Colorado": ("acs_income_2018_co", "PINCP == 1", "SEX == 1", "PINCP SEX RAC1P"),
    "Public coverage": (
        "acs_public_coverage_2018_us_sample",
        "PUBCOV == 1",
        "SEX == 1",
        "PUBCOV SEX RAC1P",
    ),
    "Give Me Some Credit": (
        "give_me_some_credit",
        "SeriousDlqin2yrs == 1",
        "age >= 62",
        "SeriousDlqin2yrs age",
    ),
    "Bank marketing": ("bank_marketing", "y == 'yes'", "marital == 'married'", "y marital"),
    "HMEQ": ("hmeq", "BAD == 1", None, "BAD"),
    "HMDA": ("hmda_2024_approval", "approved == 1", "race_group == 'White'", "approved race_group"),
    "COMPAS": ("compas_two_year", "two_year_recid == 1", "race == 'Caucasian'", ""),
    "Law school": ("law_school", "pass_bar == 1", "race == 'White'", "pass_bar race"),
    "German credit": ("german_credit", "credit == 1", "status_sex == 'A92'", "credit status_sex"),
}
STUDENTS = {"Students": ("student_dropout", "Target == 'Dropout'", "Gender == 1", "Target Gender")}
# These played no part in choosing the recipe.
OTHER_TABLES = {
    "Oklahoma": ("acs_income_2018_ok", "PINCP == 1", "SEX == 1", "PINCP SEX RAC1P"),
    "Dutch census": ("dutch_census_2001", "occupation == '2_1'", "sex == 1", "occupation sex"),
    "Car insurance": (
        "car_insurance_claims",
        "clm == 1",
        "gender == 'F'",
        "clm numclaims claimcst0 gender",
    ),
    "Wages": ("cps1988_wages", "wage > 700", "ethnicity == 'afam'", "wage ethnicity"),
}
TEXAS = {
    "Texas": (
        "hmda_2022_texas",
        "approved == 1",
        "`applicant_race-1` == 3",
        "approved applicant_race-1 applicant_sex applicant_age",
    )
}


def load(folder, name, most_rows=MOST_ROWS):
    """Shuffled rows: inputs with text and codes as categories, labels and groups."""
    file, outcome, group, dropped = (TABLES | STUDENTS | OTHER_TABLES | TEXAS)[name]
    frame = read(folder, file).sample(frac=1, random_state=0)[:most_rows].reset_index(drop=True)
    if name == "Texas":  # these numbers arrive as text, because a few cells say "Exempt"
        for column in ("loan_to_value_ratio", "property_value"):
            frame[column] = pd.to_numeric(frame[column], errors="coerce")
    X = frame[COMPAS] if name == "COMPAS" else frame.drop(columns=dropped.split())
    codes = list(X) if name == "Dutch census" else [*ACS_CATEGORIES, *COVERAGE_CATEGORIES]
    text = [c for c in X if c in codes or not pd.api.types.is_numeric_dtype(X[c])]
    groups = pd.Series(np.zeros(len(X))) if group is None else frame.eval(group).rename("group")
    return X.astype(dict.fromkeys(text, "category")), frame.eval(outcome).astype(int), groups


def booster(seed):
    """LightGBM at its defaults."""
    return lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, random_state=seed)


def fit_lightgbm(X, y, seed, **options):
    """Find the number of trees by early stopping on an eighth of the rows, then refit on all."""
    settings = {
        "learning_rate": 0.03,
        "num_leaves": 20,
        "colsample_bytree": 0.6,
        "subsample": 0.8,
        "subsample_freq": 1,
        "n_jobs": 1,
        "verbose": -1,
        "random_state": seed,
    } | options
    parts = train_test_split(X, y, test_size=1 / 8, stratify=y, random_state=seed)
    probe = lightgbm.LGBMClassifier(n_estimators=2000, **settings)
    stopping = [lightgbm.early_stopping(50, verbose=False)]
    probe.fit(parts[0], parts[2], eval_X=parts[1], eval_y=parts[3], callbacks=stopping)
    return lightgbm.LGBMClassifier(n_estimators=probe.best_iteration_, **settings).fit(X, y)
