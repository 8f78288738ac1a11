"""Run every benchmark, and rewrite the README's headline table.

Scripts that report times run one at a time, and the others side by side. A failure does not stop
the rest. A second run skips the scripts that finished, unless the code has changed since.
"""

import hashlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import headline
from _common import RESULTS, parser

HERE = Path(__file__).resolve().parent
PROGRESS = HERE.parent / "build" / "benchmarks"
TIMED = [
    "accuracy",
    "correction",
    "scaling",
    "certificates",
    "cheapest_change",
    "smoothing_speed",
    "serving",
]
# The longest come first, so that the workers finish together.
UNTIMED = [
    "new_rows",
    "confidence",
    "defaults",
    "solvers",
    "smoothing_worst_class",
    "monotone",
    "triage",
    "alarms",
    "search",
    "states",
]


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
    done, log = folder / f"{name}.done", folder / f"{name}.log"
    if done.exists():
        print(f"{name}: done before", flush=True)
        return True
    command = [sys.executable, HERE / f"{name}.py", "--data", args.data, "--output", args.output]
    start = time.monotonic()
    with log.open("w") as file:
        ended = subprocess.run(command, cwd=folder, stdout=file, stderr=file, check=False)
    outcome = f"failed (see {log})" if ended.returncode else "done"
    print(f"{name}: {outcome} after {time.monotonic() - start:.0f} s", flush=True)
    if not ended.returncode:
        done.touch()
    return not ended.returncode


def main():
    scripts, arguments = [*TIMED, *UNTIMED], parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=scripts, default=scripts, metavar="SCRIPT")
    arguments.add_argument("--kind", choices=["timed", "untimed"], help="run only one kind")
    arguments.add_argument("--jobs", type=int, default=2, help="untimed scripts to run at once")
    args = arguments.parse_args()
    if args.data is None or not (args.data / "adult.parquet").exists():
        raise SystemExit("Pass --data, the folder of the tables in docs/benchmarks/index.md.")
    args.data, args.output = args.data.resolve(), args.output.resolve()
    folder, finished = work_folder(args.data, args.output), {}
    print(f"The logs are in {folder}.", flush=True)
    for kind, names, n_jobs in (("timed", TIMED, 1), ("untimed", UNTIMED, args.jobs)):
        wanted = [name for name in names if name in args.only and args.kind in (None, kind)]
        with ThreadPoolExecutor(n_jobs) as pool:
            finished |= zip(wanted, pool.map(lambda n: run(n, args, folder), wanted), strict=True)
    if failed := [name for name, ok in finished.items() if not ok]:
        raise SystemExit(f"Failed: {', '.join(failed)}. Retry them with --only.")
    if args.output == RESULTS.resolve():
        headline.main()


if __name__ == "__main__":
    main()
