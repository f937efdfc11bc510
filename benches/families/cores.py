"""The rows by which thread scaling is judged, most of which belong to other families."""

from benches.families.attention import row
from benches.spec import Target

ROWS = [row("one-entry", "One short text", (1, 12, 128, 64), Target(1.1))]

# What --scaling runs unless rows are named.
SWEPT = (
    *("swbd", "softmax-short", "index-8", "points", "bert", "causal-int16", "decode"),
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
    "query": 6,
    "sentences": 13,
}
