"""The `nanguard` command."""

import argparse
import sys
from collections.abc import Sequence

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.formats import incidents

_FEWEST_DEMO_STEPS = 50
_SHOWN_OF_EACH = 3


def _report(root: str) -> int:
    """Print every incident that can be read, and name those that cannot."""
    found = incidents.find(root)
    if not found:
        print(f"There are no incidents in {root}")
    status = 0
    for folder in found:
        try:
            print(incidents.read(folder), end="\n\n")
        except ValueError as error:
            print(f"nanguard: {wording.printable(str(error))}", file=sys.stderr)
            status = 1
    return status


def _check(paths: Sequence[str]) -> int:
    """The status is 1 if a file is not finite, and else 2 if one cannot be read."""
    from lightning_nanguard.runtime import checkpoint_files  # It needs torch, which takes seconds to import.

    statuses: dict[str, int] = {}
    found = [file for given in paths for file in checkpoint_files.find(given)]
    for path in found:
        try:
            total, bad = checkpoint_files.check(path)
        except ValueError as error:
            print(f"nanguard: {wording.printable(str(error))}", file=sys.stderr)
            statuses[path] = 2
            continue
        verdict = f"Not finite: {len(bad):,} of" if bad else "All finite:"
        shown = bad if len(found) == 1 else bad[:_SHOWN_OF_EACH]
        print(*map(wording.printable, [f"{path}: {verdict} {wording.count(total, 'tensor')}.", *shown]), sep="\n  ")
        statuses[path] = int(bool(bad))
    if len(statuses) > 1:
        whole = {path: checkpoint_files.whole_of(path) for path in statuses}
        spoiled = {whole[path] for path in statuses if statuses[path]}
        newest = max((path for path in statuses if whole[path] not in spoiled), key=files.modified, default=None)
        line = f"The newest finite checkpoint is {whole[newest]}" if newest else "No checkpoint is finite."
        print(wording.printable(line))
    return min(filter(None, statuses.values()), default=0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nanguard", description="Tools for training runs that go NaN.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model through staged faults; logs go to ./nanguard_demo")
    demo.add_argument("--steps", type=int, default=600, help="how long to train (default: %(default)s)")
    report = commands.add_parser("report", help="print a run's incidents")
    report.add_argument("dir", metavar="DIR", help="an incident's folder, or any folder or fsspec URL above it")
    check = commands.add_parser("check", help="list checkpoints' non-finite tensors; exits 1 if there are any")
    check.add_argument(
        "paths", metavar="PATH", nargs="+", help="a checkpoint, a safetensors file, or a folder; any fsspec URL"
    )
    args = parser.parse_args(argv)

    if args.command != "demo":
        try:
            return _check(args.paths) if args.command == "check" else _report(args.dir)
        except (ValueError, OSError, ImportError) as error:
            print(f"nanguard: {wording.printable(str(error))}", file=sys.stderr)
            return 2 if args.command == "check" else 1
    if args.steps < _FEWEST_DEMO_STEPS:
        demo.error(f"--steps should be {_FEWEST_DEMO_STEPS} or more")
    from lightning_nanguard.demo.run import run  # It needs torch too.

    run(args.steps)
    return 0
