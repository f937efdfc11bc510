from collections.abc import Sequence
from typing import final

from fastattn._checks import Array

def available_isas() -> list[str]: ...
def select_isa(name: str) -> None: ...
def current_isa() -> str: ...
def set_num_threads(count: int) -> None: ...
def get_num_threads() -> int: ...
def last_team_size() -> int: ...
def has_openmp() -> bool: ...
def before_fork() -> None: ...
def after_fork() -> None: ...
def fma_burst(rounds: int) -> float: ...

@final
class Split:
    buffer: bytes
    count: int
    rows: int
    shortest: int
    longest: int
    def __init__(self, name: str, values: Array, are_lengths: bool) -> None: ...

@final
class BandLayout:
    def __init__(
        self,
        taps: int,
        dilation: int,
        origin: int = 0,
        lengths: Split | None = None,
        zero_frame: Array | None = None,
    ) -> None: ...
    def dot_products(self, alpha: float, a: Array, b: Array, c: Array) -> None: ...
    def scales_to_output(
        self, alpha: float, b: Array, c: Array, a: Array, accumulate: bool
    ) -> None: ...
    def scales_to_input(
        self, alpha: float, a: Array, c: Array, b: Array, accumulate: bool
    ) -> None: ...
    def forward(
        self,
        scale: float,
        queries: Array,
        keys: Array,
        values: Array | None,
        output: Array | None,
        weights: Array | None,
        accumulate: bool,
    ) -> None: ...
    def backward(
        self,
        scale: float,
        inputs: Sequence[Array],
        logit_grad: Array,
        gradients: Sequence[Array],
        accumulate: bool,
    ) -> None: ...

def sequence_softmax(split: Split, x: Array, out: Array) -> None: ...
def sequence_softmax_backward(split: Split, grad: Array, y: Array, out: Array) -> None: ...
def sequence_sum(split: Split, x: Array, out: Array) -> None: ...
def attention_padding_mask(
    scores: Array, group_rows: int, pad_begin: Array, value: float, out: Array
) -> None: ...
def clipped_lengths(split: Split, limit: int, out: Array) -> None: ...

@final
class AttentionProblem:
    def __init__(
        self,
        itemsize: int,
        q: Array,
        k: Array,
        v: Array,
        scale: float,
        softcap: float,
        dropout: float,
        seed: int,
    ) -> None: ...
    def set_entries(
        self,
        queries: Split | None,
        keys: Split | None,
        offsets: Array | None,
        left: int,
        right: int,
    ) -> None: ...
    def set_bias(self, bias: Array) -> None: ...
    def set_mask(self, mask: Array) -> None: ...

def attention_forward(problem: AttentionProblem, output: Array, lse: Array | None) -> None: ...
def attention_weights(problem: AttentionProblem, weights: Array) -> None: ...
def attention_backward(
    problem: AttentionProblem,
    grad: Array,
    output: Array,
    lse: Array,
    dq: Array,
    dk: Array,
    dv: Array,
) -> None: ...

ACTIVATIONS: dict[str, int]

@final
class PackedMatrix:
    def __init__(
        self, matrix: Array, gated: bool, scales: Array | None = None, sums: Array | None = None
    ) -> None: ...
    def unpack(self, out: Array) -> None: ...
    def apply(
        self,
        x: Array,
        bias: Array | None,
        activation: int,
        residual: Array | None,
        out: Array,
        first: int,
    ) -> None: ...

def new_rows(rows: int, columns: int) -> Array: ...
def layer_norm(x: Array, gamma: Array, beta: Array | None, eps: float, out: Array) -> None: ...
def rotate(split: Split, turns: Array, x: Array) -> None: ...
