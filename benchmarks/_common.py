"""What the benchmark scripts share: arguments, public tables, timing and result files."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

RESULTS = Path(__file__).parents[1] / "docs" / "benchmarks" / "results"
ACS_CATEGORIES = ["COW", "MAR", "OCCP", "POBP", "RELP"]


def parser(description):
    """The arguments of every script. Also holds the process to one thread."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--data", type=Path, help="folder of the public tables listed in docs/benchmarks/index.md"
    )
    arguments.add_argument("--output", type=Path, default=RESULTS, help="folder for the results")
    return arguments


def read(folder, name):
    if folder is None:
        raise SystemExit(f"This benchmark reads {name}.parquet: pass its folder as --data.")
    return pd.read_parquet(folder / f"{name}.parquet")


def load_national(folder):
    """ACS income rows of all states: inputs, labels, and sex, race and state."""
    frame = read(folder, "acs_income_2018_us_sample")
    X = frame.drop(columns=["PINCP", "SEX", "RAC1P", "ST", "STATE"])
    X = X.astype(dict.fromkeys(ACS_CATEGORIES, "category"))
    return X, frame["PINCP"].astype(int), frame[["SEX", "RAC1P", "STATE"]]


def load_fashion(folder):
    """Fashion-MNIST as rows of pixels in [0, 1], with its 2,000 test images last, and labels."""
    if folder is None:
        raise SystemExit("This benchmark reads fashion_mnist_12k.npz: pass its folder as --data.")
    images = np.load(folder / "fashion_mnist_12k.npz")
    X = np.concatenate([images["X_train"], images["X_test"]]).reshape(-1, 784) / 255
    return X, np.concatenate([images["y_train"], images["y_test"]])


def load_by_sex(folder, name):
    """Inputs, 0/1 labels and sex of ``adult``, ``compas``, ``dutch``, ``law`` or ``german``."""
    if name == "adult":
        frame = read(folder, "adult")
        y, sex = frame["income"] == ">50K", frame["sex"]
        X = frame.drop(columns=["income", "sex", "race", "split", "fnlwgt"])
    elif name == "compas":
        frame = read(folder, "compas_two_year")
        frame = frame[frame["days_b_screening_arrest"].abs() <= 30]
        y, sex = frame["two_year_recid"], frame["sex"]
        counts = ["juv_fel_count", "juv_misd_count", "juv_other_count", "priors_count"]
        X = frame[["age", "c_charge_degree", *counts]]
    elif name == "dutch":
        frame = read(folder, "dutch_census_2001")
        y, sex = frame["occupation"] == "2_1", frame["sex"]
        X = frame.drop(columns=["occupation", "sex"]).astype("category")
    elif name == "law":
        frame = read(folder, "law_school")
        y, sex = frame["pass_bar"], frame["male"]
        X = frame.drop(columns=["pass_bar", "male", "race"])
    else:
        frame = read(folder, "german_credit")
        y, sex = frame["credit"] == 1, frame["status_sex"] == "A92"
        X = frame.drop(columns=["credit", "status_sex"])
    return X, y.astype(int), sex


def split(X, y, sensitive, seed):
    """X_train, X_test, y_train, y_test, s_train, s_test, with 30% of the rows for the test."""
    return train_test_split(X, y, sensitive, test_size=0.3, stratify=y, random_state=seed)


def timed(function, *args, **options):
    """What the call returns, and its CPU seconds."""
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def cpu_seconds(function, repeats=1):
    """The least CPU time that ``function()`` takes in some calls."""
    return min(timed(function)[1] for _ in range(repeats))


def fastest(jobs, repeats):
    """The best time of each job, taking turns so that a slow spell falls on all alike."""
    times = [{name: cpu_seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    return pd.DataFrame(times).min()


def report(folder, name, table, floatfmt=".3f"):
    """Print a table, and write it as Markdown for the manual to include."""
    text = (
        table.astype(object).where(table.notna(), None).to_markdown(index=False, floatfmt=floatfmt)
    )
    print(f"\n{name}\n{text}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text + "\n", encoding="utf-8")
