"""Runs seeded problems with known answers, and prints the pass rate of each family and paper."""

import argparse
import importlib
import time

from .marking import mark_seed

PAPERS = ("equations", "programs", "safety", "logs", "reading")


def select(name):
    """The families that PAPER or PAPER.FAMILY names, by their full names."""
    paper, _, only = name.partition(".")
    if paper not in PAPERS:
        raise LookupError(f"there is no paper {paper!r}; choose from {', '.join(PAPERS)}")
    families = {each.__name__: each for each in importlib.import_module(f".{paper}", __package__).FAMILIES}
    if only and only not in families:
        raise LookupError(f"{paper} has no family {only!r}; choose from {', '.join(families)}")
    return {f"{paper}.{key}": family for key, family in families.items() if only in ("", key)}


def run_family(name, family, seeds):
    """Whether each seed passed. Prints a line for each, with its processor time."""
    passes = []
    for seed in seeds:
        started = time.process_time()
        passed, detail = mark_seed(family, seed)
        seconds = time.process_time() - started
        print(f"{name} {seed} {'pass' if passed else 'FAIL'} {seconds:.1f} s: {detail}", flush=True)
        passes.append(passed)
    return passes


def print_pass_rates(passes_by_family):
    passes_by_paper = {}
    for name, passes in passes_by_family.items():
        passes_by_paper.setdefault(name.partition(".")[0], []).extend(passes)
    for group in (passes_by_family, passes_by_paper):
        print()
        for name, passes in group.items():
            print(f"{name}: {sum(passes)} of {len(passes)}")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m experiments.exam", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=PAPERS, metavar="PAPER[.FAMILY]", help=f"default: {' '.join(PAPERS)}"
    )
    parser.add_argument(
        "--seeds",
        nargs=2,
        type=int,
        default=(0, 5),
        metavar=("FIRST", "STOP"),
        help="STOP is left out (default: 0 5). Develop below 100; from 1000 up is kept for a final check",
    )
    options = parser.parse_args(arguments)
    first, stop = options.seeds
    if not 0 <= first < stop:
        parser.error(f"--seeds needs 0 <= FIRST < STOP, got {first} and {stop}")
    families = {}
    for name in options.names:
        try:
            families |= select(name)
        except LookupError as error:
            parser.error(str(error))
    print_pass_rates(
        {name: run_family(name, family, range(first, stop)) for name, family in families.items()}
    )
