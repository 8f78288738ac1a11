"""Time and peak memory of the whole process, for a fit on a streamed Parquet file (Linux)."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from _common import parser, report

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import fairness_gap

TARGET = "high_income"
SAMPLE_ROWS, CHUNK_ROWS = 50_000, 100_000


def write_file(path, table, n_rows):
    rng = np.random.default_rng(0)
    rows = pa.Table.from_pandas(table, preserve_index=False)
    with pq.ParquetWriter(path, rows.schema) as writer:
        for start in range(0, n_rows, CHUNK_ROWS):
            drawn = rng.integers(len(rows), size=min(CHUNK_ROWS, n_rows - start))
            writer.write_table(rows.take(drawn))


def train(path, dtypes):
    """One pass over the file, then a repair on a sample that is drawn along the way."""
    model = ConstrainedNNClassifier(
        bound=0.02, margin=None, sensitive_columns="SEX", random_state=0
    )
    rng, sample = np.random.default_rng(0), []
    with pq.ParquetFile(path) as file:
        share = SAMPLE_ROWS / file.metadata.num_rows
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(CHUNK_ROWS, row_groups=[group]):
                # Category dtypes tell the model of levels that the first chunk lacks.
                chunk = batch.to_pandas().astype(dtypes)
                model.partial_fit(chunk.drop(columns=TARGET), chunk[TARGET], classes=[0, 1])
                sample.append(chunk[rng.random(len(chunk)) < share])
    sample = pd.concat(sample, ignore_index=True)
    model.enforce_bound(sample.drop(columns=TARGET), sample[TARGET])
    return model


def stream(n_rows):
    """The accuracy and the gap on the Colorado table, from which the file's rows are drawn."""
    acs = load_acs_income("CO")
    X, y = acs.data.assign(SEX=acs.sensitive["SEX"]), acs.target.astype(int)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "people.parquet"
        write_file(path, X.assign(**{TARGET: y}), n_rows)
        model = train(path, X.dtypes.to_dict())
    return model.score(X, y), fairness_gap(y, model.predict(X), sensitive_features=X["SEX"])


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main():
    output = parser(__doc__).parse_args().output
    imported, rows = peak_megabytes(), []
    for n_rows in (700_000, 7_000_000):
        start = time.process_time()
        accuracy, gap = stream(n_rows)
        rows.append(
            {
                "rows": f"{n_rows:,} rows",
                "CPU seconds": round(time.process_time() - start),
                "MB after imports": round(imported),
                "peak MB": round(peak_megabytes()),
                "accuracy": accuracy,
                "gap": gap,
            }
        )
    report(output, "stream_memory", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
