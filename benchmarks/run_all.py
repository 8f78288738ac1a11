"""Rerun every benchmark, one at a time, and rewrite the README's headline table."""

import subprocess
import sys
import tempfile
from pathlib import Path

import headline
from _common import RESULTS, parser

HERE = Path(__file__).resolve().parent


def main():
    args = parser(__doc__).parse_args()
    if args.data is None or not (args.data / "adult.parquet").exists():
        raise SystemExit("Pass --data, the folder of the tables in docs/benchmarks/index.md.")
    args.data, args.output = args.data.resolve(), args.output.resolve()
    scripts = [s for s in sorted(HERE.glob("[a-z]*.py")) if s.stem not in ("headline", "run_all")]
    commands = [[script, "--data", args.data, "--output", args.output] for script in scripts]
    images, table = args.data / "cifar10_jpeg.parquet", args.output / "smoothing_cifar10.md"
    commands.append(
        [HERE.parent / "examples" / "smoothing_cifar10.py", images, "--markdown", table]
    )
    failed = []
    for command in commands:
        print(f"\n== {command[0].name}", flush=True)
        with tempfile.TemporaryDirectory() as empty:  # so that none resumes from an older run
            if subprocess.run([sys.executable, *command], cwd=empty, check=False).returncode:
                failed.append(command[0].name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}. The README was left as it was.")
    if args.output == RESULTS.resolve():
        headline.main()


if __name__ == "__main__":
    main()
