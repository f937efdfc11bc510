from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

def available_isas() -> list[str]: ...
def available_builds() -> dict[str, int]: ...
def select_isa(name: str) -> None: ...
def current_isa() -> str: ...
def has_tiles(dtype: np.dtype[Any]) -> bool: ...
def set_num_threads(count: int) -> None: ...
def get_num_threads() -> int: ...
def last_team_size() -> int: ...
def has_openmp() -> bool: ...
def before_fork() -> None: ...
def after_fork_in_parent() -> None: ...
def after_fork_in_child() -> None: ...
def after_unseen_fork() -> None: ...
def usable_threads() -> int: ...
def time_tasks(call: Callable[[], object]) -> list[tuple[int, Array]]: ...
def count_tasks(call: Callable[[], object]) -> list[int]: ...
def rests_after(gains: Sequence[int], threads: int) -> list[int]: ...
def fma_burst(rounds: int) -> float: ...

@final
class Split:
    buffer: bytes | Array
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
        packed_outputs: Split | None = None,
    ) -> None: ...
    def advance(
        self,
        scale: float,
        pushes: list[tuple[Array, int, int, int, int]],
        frames: Array,
        queries: Array,
        keys: Array,
        values: Array,
        output: Array,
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

def largest_unsigned(values: Array) -> int: ...
def sort_by_index(index: Array, count: int, parts: int, places: Array) -> Split: ...
def move_rows(places: Array, in_order: Array, sorted_rows: Array, sorting: bool) -> None: ...
def sequence_softmax(split: Split, x: Array, out: Array, lse: Array | None = None) -> None: ...
def sequence_softmax_backward(split: Split, grad: Array, y: Array, out: Array) -> None: ...
def sequence_sum(
    split: Split,
    x: Array,
    numbers: Array | None,
    weights: Array | None,
    by_column: bool,
    hidden: Array | None,
    out: Array,
) -> None: ...
def list_products(
    split: Split,
    q: Array,
    k: Array,
    numbers: Array | None,
    scale: float,
    bias: Array | None,
    out: Array,
) -> None: ...
def attention_padding_mask(
    scores: Array, group_rows: int, pad_begin: Array, value: float, out: Array
) -> None: ...
def clipped_lengths(split: Split, limit: int, out: Array) -> None: ...

@final
class AttentionProblem:
    def __init__(self, compute_type: np.dtype[Any], q: Array, k: Array, v: Array) -> None: ...
    def permit_rounding(self, integer_type: np.dtype[Any]) -> None: ...
    def set_scoring(
        self,
        query_scale: float,
        parameters: tuple[float, ...],
        bias: Array | None,
        tables: Array | None,
        slopes: Array | None,
        sinks: Array | None,
        dropout: float,
        seed: int,
    ) -> None: ...
    def set_relative_tables(self, keys: Array | None, queries: Array | None) -> None: ...
    def set_visibility(
        self,
        queries: Split | None,
        keys: Split | None,
        offsets: Array | None,
        left: int | None,
        right: int | None,
        chunk: tuple[int, int | None] | None,
        mask: Array | None,
    ) -> None: ...
    def set_pages(self, table: Array, places: Array) -> None: ...

def store_in_pages(
    k: Array,
    v: Array,
    split: Split,
    table: Array,
    starts: Array,
    key_pages: Array,
    value_pages: Array,
) -> None: ...
def attention_forward(problem: AttentionProblem, output: Array, lse: Array | None) -> None: ...
def merge_attention(parts: list[tuple[Array, Array]], output: Array, lse: Array) -> None: ...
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

JOINS: dict[str, int]
BLOCK_OF_MOMENTS: int

def transpose(x: Array, out: Array) -> None: ...
def column_moments(x: Array, out: Array) -> None: ...
def scale_columns(x: Array, gains_and_shifts: Array, activation: int) -> None: ...
def layer_norm_at(
    x: int, rows: int, dim: int, gamma: int, beta: int, eps: float, centers: bool, out: int
) -> None: ...
def round_weights(weights: Array, levels: Array, scales: Array) -> None: ...
def rotate_back(weights: Array) -> None: ...

@final
class PackedMatrix:
    def __init__(
        self, matrix: Array, gated: bool, scales: Array | None = None, groups: int = 1
    ) -> None: ...
    def convolve(
        self,
        x: Array,
        axes: list[tuple[int, int, int, int, int]],
        is_depthwise: bool,
        gains: Array | None,
        bias: Array | None,
        activation: int,
        residual: Array | None,
        join: int,
        out: Array,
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
    def apply_at(
        self,
        x: int,
        rows: int,
        depth: int,
        bias: int,
        activation: int,
        residual: int,
        join: int,
        out: int,
        columns: int,
        first: int,
    ) -> None: ...

def temporary(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...
def new_rows(rows: int, columns: int) -> Array: ...
def layer_norm(
    x: Array, gamma: Array, beta: Array | None, eps: float, centers: bool, out: Array
) -> None: ...
def rotate(
    x: Array, positions: Array, frequencies: Array, interleaved: bool, out: Array
) -> None: ...
def rotate_by_table(split: Split, table: Array, x: Array) -> None: ...
