"""Train a fair model on a Parquet file that need not fit in memory.

The file is made here, by drawing rows of the embedded Colorado table again and again.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from skfairdro import ConstrainedNNClassifier
from skfairdro.datasets import load_acs_income
from skfairdro.metrics import fairness_gap

TARGET = "high_income"
SAMPLE_ROWS = 50_000


def write_file(path, table, n_rows, chunk_rows):
    rng = np.random.default_rng(0)
    rows = pa.Table.from_pandas(table, preserve_index=False)
    with pq.ParquetWriter(path, rows.schema) as writer:
        for start in range(0, n_rows, chunk_rows):
            drawn = rng.integers(len(rows), size=min(chunk_rows, n_rows - start))
            writer.write_table(rows.take(drawn))


def train(path, dtypes, chunk_rows):
    """One pass over the file, then a repair on a sample that is drawn along the way."""
    model = ConstrainedNNClassifier(bound=0.02, sensitive_columns="SEX", random_state=0)
    rng, sample = np.random.default_rng(0), []
    with pq.ParquetFile(path) as file:
        share = SAMPLE_ROWS / file.metadata.num_rows
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(chunk_rows, row_groups=[group]):
                # Category dtypes tell the model of levels that the first chunk lacks.
                chunk = batch.to_pandas().astype(dtypes)
                model.partial_fit(chunk.drop(columns=TARGET), chunk[TARGET], classes=[0, 1])
                sample.append(chunk[rng.random(len(chunk)) < share])
    print(f"gap on the last chunk: {model.gap_:.4f}")
    sample = pd.concat(sample, ignore_index=True)
    model.enforce_bound(sample.drop(columns=TARGET), sample[TARGET])
    print(f"gap on {len(sample):,} sampled rows: {model.gap_:.4f}, feasible: {model.feasible_}")
    return model


def main(n_rows=100_000, chunk_rows=20_000):
    """The accuracy and the gap on the table that the rows were drawn from."""
    acs = load_acs_income("CO")
    X, y = acs.data.assign(SEX=acs.sensitive["SEX"]), acs.target.astype(int)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "people.parquet"
        write_file(path, X.assign(**{TARGET: y}), n_rows, chunk_rows)
        model = train(path, X.dtypes.to_dict(), chunk_rows)
    accuracy = model.score(X, y)
    gap = fairness_gap(
        y, model.predict(X), sensitive_features=X["SEX"], constraint="demographic_parity"
    )
    print(f"on the whole table: accuracy {accuracy:.3f}, gap {gap:.4f}")
    return accuracy, gap


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--chunk-rows", type=int, default=20_000)
    arguments = parser.parse_args()
    main(arguments.rows, arguments.chunk_rows)
