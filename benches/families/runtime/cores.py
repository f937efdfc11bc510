"""The rows by which thread scaling is judged, most of which belong to other families."""

from benches.families.fused.forward import dense, float32_peers, row, with_fastattn
from benches.limits import copy_of
from benches.spec import Case, Row, Target


def long_decode() -> Case:
    """Its keys and values are larger than most L3 caches."""
    problem = dense((1, 32, 1, 128), kv_heads=8, keys=16_384)
    return Case(with_fastattn(problem), float32_peers(problem), copy_of(problem.k, problem.v))


ROWS = [
    row("one-entry", "One short text", (1, 12, 128, 64), Target(1.1)),
    Row("long-decode", "Decoding, 8 heads of 16,384 keys", long_decode, Target(1.1)),
]

# What --scaling runs unless rows are named.
SWEPT = (
    *("swbd", "softmax-short", "index-1", "points", "bert", "causal-int16", "long-decode"),
    *("linear-up-128", "query", "sentences"),
)

# What --project runs, and the speed-up that each row's tasks should allow on TARGET_CORES.
TARGET_CORES = 16
PROJECTED = {
    "swbd": 14,
    "utterance": 11,
    "softmax-short": 11,
    "index-1": 8,
    "index-8": 10,
    "bert": 14,
    "causal": 14,
    "causal-int16": 13,
    "one-entry": 10,
    "decode": 12,
    "query": 7,
    "sentences": 13,
}
