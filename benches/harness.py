"""Running one benchmark: check that the contestants agree, race them, record the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benches.limits import COPY
from benches.peers import missing, use_threads
from benches.results import Reading, Results, Scaling, Timing
from benches.spec import Benchmark, Case, Device, Gauge, Limit, Peer, Row
from benches.timing import Runner, race

# Relative. Peers that sum a million terms in one float32 chain need this much.
TOLERANCE = 1e-3
LARGEST_ERROR = 0.1  # beyond which we are wrong, in any precision. A peer's is only reported


@dataclass(frozen=True)
class Plan:
    compare: Sequence[int]  # thread counts at which peers and limits run
    sweep: Sequence[int]  # thread counts of the scaling sweep: none, or from 1 up
    seconds: float  # per row and thread count
    with_peers: bool


class DisagreementError(Exception):
    """Two contestants computed different things, so their times cannot be compared."""


def run(benchmark: Benchmark, plan: Plan, results: Results) -> None:
    if isinstance(benchmark, Gauge):
        results.readings += [
            Reading(benchmark.name, n, benchmark.read(n), benchmark.unit, benchmark.ceiling)
            for n in plan.compare
        ]
    else:
        _run_row(benchmark, plan, results)


def _run_row(row: Row, plan: Plan, results: Results) -> None:
    compare, sweep = (plan.compare, plan.sweep) if row.threaded else (plan.compare[:1], [])
    case = row.build()
    # Yardsticks are our own code, so they run even without peers.
    peers = [peer for peer in case.peers if plan.with_peers or peer.unpack is None]
    peers = [peer for peer in peers if compare and _installed(peer, results)]
    if case.expected:
        _check(case.result(), case.expected(), f"{row.name}: the reference")

    # All thread counts share one race, so that drift cancels in the speed-ups too.
    ours = {n: Runner(case.ours, n, case.device) for n in sorted({*compare, *sweep})}
    rivals = {n: {peer.name: _enter(peer, n, row, case) for peer in peers} for n in compare}
    errors = _errors(case, peers, rivals[compare[0]]) if compare else {}
    is_copy = case.limit is not None and case.limit.name == COPY
    bounded = ours if is_copy else compare
    bounds = {n: _enter_limit(case.limit, n, case.device) for n in bounded} if case.limit else {}
    plain = {n: Runner(case.plain, n, case.device) for n in compare} if case.plain else {}
    runners = [*ours.values(), *plain.values(), *(runner for runner, _ in bounds.values())]
    runners += [runner for entered in rivals.values() for runner in entered.values()]
    free_cpus = race(runners, plan.seconds * len(ours))

    limit_times = {n: runner.best * factor for n, (runner, factor) in bounds.items()}
    results.timings += [
        Timing(
            row=row.name,
            about=row.about,
            threads=n,
            ours=ours[n].best,
            peers={name: runner.best for name, runner in rivals[n].items()},
            target=row.target,
            plain=plain[n].best if plain else None,
            limit_name=case.limit.name if case.limit else None,
            limit=limit_times.get(n),
            errors=errors,
        )
        for n in compare
    ]
    results.scaling += [
        Scaling(
            row=row.name,
            about=row.about,
            threads=n,
            ours=ours[n].best,
            speedup=ours[1].best / ours[n].best,
            spread=ours[n].spread,
            copy_speedup=limit_times[1] / limit_times[n] if is_copy else None,
            free_cpus=free_cpus,
        )
        for n in sweep
    ]


def _installed(peer: Peer, results: Results) -> bool:
    absent = missing(peer.needs)
    if absent:
        results.skipped[peer.name] = f"{', '.join(absent)} not installed"
    return not absent


def _enter(peer: Peer, threads: int, row: Row, case: Case) -> Runner:
    call = peer.prepare(threads)
    if peer.unpack and not case.exact:
        use_threads(threads)
        _check(case.result(), peer.unpack(call()), f"{row.name}: {peer.name}")
    return Runner(call, threads, case.device, is_peer=True)


def _errors(case: Case, peers: Sequence[Peer], runners: dict[str, Runner]) -> dict[str, float]:
    """sum|got - exact| / sum|exact|, by contestant."""
    if not case.exact:
        return {}
    exact, errors = case.exact(), {}
    outputs = {peer.name: (peer.unpack or np.asarray)(runners[peer.name].call()) for peer in peers}
    for name, output in {"fastattn": case.result(), **outputs}.items():
        errors[name] = float(np.abs(output - exact).sum() / np.abs(exact).sum())
    if not errors["fastattn"] < LARGEST_ERROR:
        raise DisagreementError(f"fastattn has an error of {errors['fastattn']:.3g}")
    return errors


def _enter_limit(limit: Limit, threads: int, device: Device) -> tuple[Runner, float]:
    use_threads(threads)
    call, factor = limit.prepare(threads)
    return Runner(call, threads, device), factor


def _check(ours: Any, theirs: Any, who: str) -> None:
    """Compare two arrays, or two tuples of arrays."""
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for a, b in pairs:
        if a.shape != b.shape:
            raise DisagreementError(f"{who} gives shape {b.shape}, and fastattn {a.shape}")
        # Results near zero are judged against a typical one, which mask values must not inflate.
        if not np.allclose(a, b, rtol=TOLERANCE, atol=TOLERANCE * min(1, np.abs(b).mean())):
            raise DisagreementError(f"{who} and fastattn differ by {np.abs(a - b).max():.3g}")
