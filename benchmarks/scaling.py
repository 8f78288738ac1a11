"""Time and peak memory of each operation, by the number of rows (Linux with glibc)."""

import ctypes
import gc
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from _common import load_national, parser, report, timed
from sklearn.base import clone

from skfairdro import ConstrainedNNClassifier, SmoothedClassifier, WDROBoundEstimator, audit

SIZES = [7_000, 70_000, 700_000]
STREAMED = [700_000, 7_000_000]
SAMPLE_ROWS, CHUNK_ROWS = 50_000, 100_000
N_VOTES = 32


def operations(X, y, sex):
    """Functions of the same three. All but the fits use models that were fitted on these rows."""
    fair, smoothed, robust = (
        model.fit(X, y, sensitive_features=sex)
        for model in (
            ConstrainedNNClassifier(bound=0.02, random_state=0),
            SmoothedClassifier(random_state=0),
            WDROBoundEstimator(random_state=0),
        )
    )

    def fit(model):
        return lambda X, y, sex: clone(model).fit(X, y, sensitive_features=sex)

    return {
        "Fair `fit`": fit(fair),
        "Fair `predict`": lambda X, y, sex: fair.predict(X),
        "`audit`": lambda X, y, sex: audit(fair, X, y, sensitive_features=sex),
        "Smoothed `fit`": fit(smoothed),
        "Smoothed `certify`": lambda X, y, sex: smoothed.certify(X, n_samples=N_VOTES),
        "WDRO `fit`": fit(robust),
        "WDRO `certify`": lambda X, y, sex: robust.certify(
            X, y, sensitive_features=sex, method="fast"
        ),
    }


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def measure(function, *args):
    """CPU seconds, and the most resident memory beyond what the process held before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = megabytes("VmRSS")
    _, seconds = timed(function, *args)
    return f"{seconds:.2f} ({megabytes('VmHWM') - before:.0f})"


def in_memory(parts):
    def first(n_rows):
        return [part[:n_rows] for part in parts]

    for name, function in operations(*first(SIZES[0])).items():
        function(*first(500))  # late imports and caches
        yield {"Operation": name} | {f"{n:,} rows": measure(function, *first(n)) for n in SIZES}


def write_file(path, table, n_rows):
    rng = np.random.default_rng(0)
    rows = pa.Table.from_pandas(table, preserve_index=False)
    with pq.ParquetWriter(path, rows.schema) as writer:
        for start in range(0, n_rows, CHUNK_ROWS):
            drawn = rng.integers(len(rows), size=min(CHUNK_ROWS, n_rows - start))
            writer.write_table(rows.take(drawn))


def train(path, dtypes):
    """One pass over the file, then a repair on a sample that is drawn along the way."""
    model = ConstrainedNNClassifier(bound=0.02, sensitive_columns="SEX", random_state=0)
    rng, sample = np.random.default_rng(0), []
    with pq.ParquetFile(path) as file:
        share = SAMPLE_ROWS / file.metadata.num_rows
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(CHUNK_ROWS, row_groups=[group]):
                # Category dtypes tell the model of levels that the first chunk lacks.
                chunk = batch.to_pandas().astype(dtypes)
                model.partial_fit(chunk.drop(columns="target"), chunk["target"], classes=[0, 1])
                sample.append(chunk[rng.random(len(chunk)) < share])
    sample = pd.concat(sample, ignore_index=True)
    model.enforce_bound(sample.drop(columns="target"), sample["target"])
    return model


def streamed(X, y, sex):
    table, row = X.assign(SEX=sex, target=y), {"Operation": "Fair `partial_fit`"}
    with tempfile.TemporaryDirectory() as folder:
        for n_rows in STREAMED:
            path = Path(folder) / f"{n_rows}.parquet"
            write_file(path, table, n_rows)
            row[f"{n_rows:,} rows"] = measure(train, path, X.dtypes.to_dict())
    return row


def main():
    args = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    X, y, people = (part.sample(frac=1, random_state=0) for part in load_national(args.data))
    parts = X, y, people["SEX"]
    report(args.output, "scaling", pd.DataFrame([*in_memory(parts), streamed(*parts)]))


if __name__ == "__main__":
    main()
