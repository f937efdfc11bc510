"""Time fastattn beside its peers and the machine's limits, and sweep the thread count."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fastattn
from benches import harness, report
from benches.families import GROUPS, ROWS
from benches.families.runtime import cores
from benches.peers import missing, setting
from benches.plot import write_plot
from benches.projection import project
from benches.results import Results, restore, save
from benches.spec import Benchmark, Call, Row

SECONDS = 1.5  # for a row at one thread count
SWEEP_SECONDS = 10.0  # for a row at all of them, with --scaling
PROJECTION_SECONDS = 3.0  # for a row
SET_UP_SECONDS = 1.5  # what a row takes besides, roughly
MOST_THREADS = 1024
SCALING_PLOT = Path("scaling.png")


class Step(NamedTuple):
    name: str
    run: Call
    seconds: float


def thread_count(text: str) -> int:
    if not 1 <= int(text) <= MOST_THREADS:
        raise argparse.ArgumentTypeError(f"must be from 1 to {MOST_THREADS}, got {text}")
    return int(text)


def thread_counts(text: str) -> list[int]:
    return sorted(set(map(thread_count, text.split(","))))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="ROW-or-FAMILY", help="what to run (default: everything)")
    add("--threads", type=thread_counts, metavar="1,2", help="default: from one to all cores")
    add("--seconds", type=float, metavar="S", help="how long to time a row at each thread count")
    add("--no-peers", action="store_true", help="time only fastattn and the limits")
    add("--scaling", action="store_true", help="only speed-ups with threads: ten rows, 2 minutes")
    add("--project", type=thread_count, metavar="N", help="a ceiling on the speed-ups with N cores")
    add("--json", type=Path, metavar="F", help="also write every contestant's time here")
    add("--replay", type=Path, metavar="F", help="show what --json saved, and run nothing")
    add("--plot", type=Path, metavar="F", help="also draw the results here (needs matplotlib)")
    add("--list", action="store_true", help="describe the rows, and run nothing")
    args = parser.parse_args()

    known = {*GROUPS, *(row.name for rows in ROWS.values() for row in rows)}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no row or family is called {', '.join(unknown)}; see --list")
    if empty := [name for name in args.names if not GROUPS.get(name, True)]:
        parser.error(f"{', '.join(empty)} needs a package or a device that is not here")
    if args.plot and missing(["matplotlib"]):
        parser.error("--plot needs matplotlib")
    for path in (args.json, args.plot):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")
    if args.replay and not args.replay.is_file():
        parser.error(f"cannot read {args.replay}: no such file")
    return args


def select(names: list[str]) -> list[tuple[str, Benchmark]]:
    return [
        (module, row)
        for module, rows in ROWS.items()
        for row in rows
        if not names or {*module.split("."), row.name} & {*names}
    ]


def threaded_rows(names: list[str], usual: Iterable[str], results: Results) -> list[Row]:
    """Those named, or else the usual ones. A note is left for any that cannot take part."""
    rows = {row.name: row for _, row in select(names)}
    chosen = []
    for name in rows if names else usual:
        if (row := rows.get(name)) is None:
            results.skipped[name] = "needs the models extra: pip install '.[models]'"
        elif isinstance(row, Row) and row.threaded:
            chosen.append(row)
        else:
            results.skipped[name] = "does not time a call that uses threads"
    return chosen


def make_plan(args: argparse.Namespace) -> harness.Plan:
    cpus = fastattn.get_num_threads()
    compare = args.threads or sorted({1, cpus})
    # Every count up to 4, then doubling, so that a large machine finishes too.
    ladder = [n for n in range(1, cpus + 1) if n <= 4 or n.bit_count() == 1 or n == cpus]
    sweep = sorted({1, *(args.threads or ladder)})
    seconds = SWEEP_SECONDS / len(sweep) if args.scaling else SECONDS
    seconds = seconds if args.seconds is None else args.seconds
    if args.scaling:
        return harness.Plan([], sweep, seconds, with_peers=False)
    return harness.Plan(compare, sweep if 1 in compare else [], seconds, not args.no_peers)


def make_steps(args: argparse.Namespace, results: Results) -> list[Step]:
    plan, steps = make_plan(args), []
    rows: Sequence[Benchmark] = [] if args.project else [row for _, row in select(args.names)]
    if args.scaling:
        rows = threaded_rows(args.names, cores.SWEPT, results)
    for row in rows:
        seconds = plan.seconds * len({*plan.compare, *plan.sweep})
        steps.append(Step(row.name, partial(harness.run, row, plan, results), seconds))
    if args.project:
        seconds = PROJECTION_SECONDS if args.seconds is None else args.seconds
        targets = cores.PROJECTED if args.project == cores.TARGET_CORES else {}
        for row in threaded_rows(args.names, cores.PROJECTED, results):
            run = partial(project, row, args.project, seconds, targets.get(row.name), results)
            steps.append(Step(row.name, run, seconds))
    return steps


def measure(args: argparse.Namespace) -> Results:
    results = Results(setting=setting())
    steps = make_steps(args, results)
    for done, step in enumerate(steps):
        left = sum(later.seconds + SET_UP_SECONDS for later in steps[done:])
        time_left = f"{left:.0f} s" if left < 100 else f"{left / 60:.0f} minutes"
        print(f"[{done + 1}/{len(steps)}] {step.name}, about {time_left} left", file=sys.stderr)
        try:
            step.run()
        except harness.DisagreementError as error:
            sys.exit(f"error: {error}")
        except OSError as error:  # such as a model that cannot be downloaded
            results.skipped[step.name] = str(error).partition("\n")[0]
        results.setting = setting()
        if args.json:  # after every row, so that a run cut short keeps what it has
            save(results, args.json)
    return results


def main() -> None:
    args = parse_arguments()
    selected = select(args.names)
    if args.list:
        for module, row in selected:
            print(f"{module.replace('.', ' '):<25}{row.name:<26} {row.about}")
        return

    names = {row.name for _, row in selected} if args.names else None
    results = restore(args.replay, names) if args.replay else measure(args)
    if args.scaling:
        results.timings, results.readings = [], []
    print(report.render(results))
    plot = args.plot or (SCALING_PLOT if args.scaling and results.scaling else None)
    if plot and missing(["matplotlib"]):
        print("\nskipped the plot: matplotlib not installed")
    elif plot:
        write_plot(results, plot)
        print(f"\nThe plot is in {plot}.", file=sys.stderr)


if __name__ == "__main__":
    main()
