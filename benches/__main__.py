"""Time fastattn beside its peers and the machine's limits, and sweep the thread count."""

import argparse
import sys
from pathlib import Path

import fastattn
from benches import harness, report
from benches.families import FAMILIES
from benches.peers import missing, setting
from benches.plot import write_plot
from benches.results import Results, restore, save
from benches.spec import Benchmark


def thread_counts(text: str) -> list[int]:
    counts = sorted({int(count) for count in text.split(",")})
    if counts[0] < 1:
        raise argparse.ArgumentTypeError("thread counts start at 1")
    return counts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="ROW-or-FAMILY", help="what to run (default: everything)")
    add("--threads", type=thread_counts, metavar="1,2", help="default: one, and all cores")
    add("--seconds", type=float, default=1.5, metavar="S", help="per row and thread count (1.5)")
    add("--no-peers", action="store_true", help="time only fastattn and the limits")
    add("--scaling", action="store_true", help="only the thread-scaling sweep")
    add("--json", type=Path, metavar="F", help="also write every contestant's time here")
    add("--replay", type=Path, metavar="F", help="show what --json saved, and run nothing")
    add("--plot", type=Path, metavar="F", help="also draw the results here (needs matplotlib)")
    add("--list", action="store_true", help="describe the rows, and run nothing")
    args = parser.parse_args()

    known = {*FAMILIES, *(row.name for rows in FAMILIES.values() for row in rows)}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no row or family is called {', '.join(unknown)}; see --list")
    if empty := [name for name in args.names if not FAMILIES.get(name, True)]:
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
        (family, row)
        for family, rows in FAMILIES.items()
        for row in rows
        if not names or family in names or row.name in names
    ]


def make_plan(args: argparse.Namespace) -> harness.Plan:
    cores = fastattn.get_num_threads()
    compare = args.threads or sorted({1, cores})
    # Every count up to 4, then doubling, so that a large machine finishes too.
    ladder = [n for n in range(1, cores + 1) if n <= 4 or n.bit_count() == 1 or n == cores]
    sweep = args.threads or ladder
    if args.scaling:
        return harness.Plan([], sorted({1, *sweep}), args.seconds, with_peers=False)
    return harness.Plan(compare, sweep if 1 in sweep else [], args.seconds, not args.no_peers)


def measure(selected: list[tuple[str, Benchmark]], args: argparse.Namespace) -> Results:
    plan, results = make_plan(args), Results()
    for number, (family, row) in enumerate(selected, 1):
        print(f"[{number}/{len(selected)}] {family}: {row.name}", file=sys.stderr)
        try:
            harness.run(row, plan, results)
        except harness.DisagreementError as error:
            sys.exit(f"error: {error}")
        results.setting = setting()
        if args.json:  # after every row, so that a run cut short keeps what it has
            save(results, args.json)
    return results


def main() -> None:
    args = parse_arguments()
    selected = select(args.names)
    if args.list:
        for family, row in selected:
            print(f"{family:<14}{row.name:<26}{row.about}")
        return

    names = {row.name for _, row in selected} if args.names else None
    results = restore(args.replay, names) if args.replay else measure(selected, args)
    if args.scaling:
        results.timings, results.readings = [], []
    print(report.render(results))
    if args.plot:
        write_plot(results, args.plot)


if __name__ == "__main__":
    main()
