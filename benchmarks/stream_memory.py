"""Time and peak memory of the whole process, for the streamed fit of stream_parquet.py (Linux)."""

import resource
import runpy
import time
from pathlib import Path

import pandas as pd
from _common import parser, report

CHUNK_ROWS = 100_000


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main():
    output = parser(__doc__).parse_args().output
    stream = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "stream_parquet.py"))[
        "main"
    ]
    imported, rows = peak_megabytes(), []
    for n_rows in (700_000, 7_000_000):
        start = time.process_time()
        accuracy, gap = stream(n_rows, CHUNK_ROWS)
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
