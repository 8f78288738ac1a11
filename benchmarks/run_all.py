"""Run every benchmark, one at a time, and rewrite the README's headline table.

A run that is stopped or fails carries on where it was, unless the code has changed since.
"""

import hashlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

import headline
from _common import RESULTS, parser

HERE = Path(__file__).resolve().parent
PROGRESS = HERE.parent / "build" / "benchmarks"
TOOLS = ("compare_cpu", "headline", "run_all", "wdro_brackets")  # they write no table
SCRIPTS = [script.stem for script in sorted(HERE.glob("[a-z]*.py")) if script.stem not in TOOLS]


def work_folder(*settings):
    """Where this code, with these settings, keeps its logs and notes which scripts are done."""
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted([*HERE.glob("*.py"), *HERE.parent.glob("skfairdro/**/*.py")]):
        digest.update(source.read_bytes())
    folder = PROGRESS / digest.hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run(name, args, folder):
    """Whether the script has finished, now or in an earlier run."""
    done = folder / f"{name}.done"
    if done.exists():
        print(f"\n== {name}: done before", flush=True)
        return True
    print(f"\n== {name}", flush=True)
    start = time.monotonic()
    command = [sys.executable, HERE / f"{name}.py", "--data", args.data, "--output", args.output]
    if subprocess.run(command, cwd=folder, check=False).returncode:
        return False
    print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    done.touch()
    return True


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=SCRIPTS, default=SCRIPTS, metavar="SCRIPT")
    args = arguments.parse_args()
    if args.data is None or not (args.data / "adult.parquet").exists():
        raise SystemExit("Pass --data, the folder of the tables in docs/benchmarks/index.md.")
    args.data, args.output = args.data.resolve(), args.output.resolve()
    folder = work_folder(args.data, args.output)
    failed = [name for name in args.only if not run(name, args, folder)]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}. Run again to retry only those.")
    if args.output == RESULTS.resolve():
        headline.main()
    if set(args.only) == set(SCRIPTS):
        shutil.rmtree(PROGRESS)


if __name__ == "__main__":
    main()
