"""The `nanguard` command."""

import argparse
import sys
from collections.abc import Sequence

from lightning_nanguard.core import wording
from lightning_nanguard.core.formats import incidents

_FEWEST_DEMO_STEPS = 50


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


def _check(path: str) -> int:
    from lightning_nanguard.runtime import checkpoint_files  # It needs torch, which takes seconds to import.

    try:
        total, bad = checkpoint_files.check(path)
    except ValueError as error:
        print(f"nanguard: {wording.printable(str(error))}", file=sys.stderr)
        return 2
    for line in bad:
        print(wording.printable(line))
    print(
        f"Not finite: {len(bad):,} of {wording.count(total, 'tensor')}."
        if bad
        else f"All finite: {wording.count(total, 'tensor')}."
    )
    return 1 if bad else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nanguard", description="Tools for training runs that go NaN.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model through staged faults; logs go to ./nanguard_demo")
    demo.add_argument("--steps", type=int, default=600, help="how long to train (default: %(default)s)")
    report = commands.add_parser("report", help="print a run's incidents")
    report.add_argument("dir", metavar="DIR", help="an incident's folder, or any folder or fsspec URL above it")
    check = commands.add_parser("check", help="list a checkpoint's non-finite tensors; exits 1 if there are any")
    check.add_argument("file", metavar="FILE", help="a file or fsspec URL that `torch.save` or a Trainer wrote")
    args = parser.parse_args(argv)

    if args.command == "check":
        return _check(args.file)

    if args.command == "report":
        try:
            return _report(args.dir)
        except (ValueError, OSError, ImportError) as error:
            print(f"nanguard: {error}", file=sys.stderr)
            return 1
    if args.steps < _FEWEST_DEMO_STEPS:
        demo.error(f"--steps should be {_FEWEST_DEMO_STEPS} or more")
    from lightning_nanguard.demo.run import run  # It needs torch too.

    run(args.steps)
    return 0
