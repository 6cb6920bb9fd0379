"""Runs tensorkiln and the baselines in turn, each in a fresh process, and prints the medians as Markdown."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import launch, report, rows
from benchmarks.comparisons import ROWS, Side

NAMES = list(dict.fromkeys(row.name for row in ROWS))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--only", choices=["ours", "baselines"], help="leave the other side out")
    parser.add_argument("--against", type=Path, metavar="DIR", help="compare with another checkout instead")
    args = parser.parse_args()
    if args.against and not (args.against / "src" / "tensorkiln").is_dir():
        parser.error(f"{args.against} is no checkout of tensorkiln")
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"no benchmark is called {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> int:
    args = parse_arguments()
    chosen = [row for row in ROWS if not args.names or row.name in args.names]
    if args.against:
        chosen = list(dict.fromkeys(row.against_checkout(args.against.resolve()) for row in chosen))
    # A side that several rows share runs once in each repeat.
    sides = list(dict.fromkeys(figure.side for row in chosen for figure in (row.ours, row.baseline)))
    if args.only:
        sides = [side for side in sides if side.is_ours == (args.only == "ours")]

    results: report.Results = {}
    for side in sides:
        try:
            launch.prepare(side)
            results[side] = []
        except launch.Unavailable as reason:
            say(f"{side.function} is skipped: {reason}")

    failed: set[Side] = set()
    with tempfile.TemporaryDirectory(prefix="tensorkiln-bench-") as name:
        scratch = Path(name)
        if any(side.reads_parquet for side in results):
            rows.write_parquet(scratch)
        for repeat in range(1, args.repeats + 1):
            # Every other repeat goes backwards, so that no side always follows the same one.
            for side in list(results)[:: 1 if repeat % 2 else -1]:
                if side in failed or (side.once and repeat > 1):
                    continue
                started = time.monotonic()
                try:
                    figures = launch.measure(side, scratch)
                except launch.Failed as error:
                    say(f"{side.function} failed: {error}")
                    failed.add(side)
                    continue
                results[side].append(figures)
                shown = ", ".join(f"{key} {report.number(value)}" for key, value in figures.items())
                say(
                    f"[{repeat}/{args.repeats}] {side.function} ({time.monotonic() - started:.0f} s): {shown}"
                )

    print(report.table(chosen, results, failed))
    print(f"\n{report.conditions(args.repeats, results)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
