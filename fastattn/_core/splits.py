"""The division of packed rows into sequences, from `lengths` or `offsets`."""

import numpy as np

from fastattn._core.checks import INT64, Array, integers, wrong_shape
from fastattn._kernels import Split


def split_by(name: str, value: object, *, are_lengths: bool) -> Split:
    """Validate lengths or offsets."""
    array = integers(name, last_level(value))
    if array.ndim != 1:
        raise wrong_shape(name, array, "a vector, or a list of vectors for a nested LoD")
    return Split(name, array, are_lengths)


def last_level(value: object) -> object:
    """Of a nested LoD, which is a list of levels. Anything else is returned as it is."""
    if isinstance(value, (list, tuple)) and value and _is_level(value[-1]):
        return value[-1]
    return value


def _is_level(item: object) -> bool:
    if isinstance(item, int):  # first, since PyTorch's compiler cannot look up its attributes
        return False
    return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0


def split_rows(rows: int, lengths: object, offsets: object, prefix: str = "") -> Split:
    """Divide `rows` by exactly one of the arguments `{prefix}lengths` and `{prefix}offsets`."""
    if (lengths is None) == (offsets is None):
        given = "neither" if lengths is None else "both"
        raise ValueError(
            f"exactly one of {prefix}lengths and {prefix}offsets is needed, got {given}"
        )
    if offsets is None:
        name, rule = prefix + "lengths", "sum to"
        split = split_by(name, lengths, are_lengths=True)
    else:
        name, rule = prefix + "offsets", "end at"
        split = split_by(name, offsets, are_lengths=False)
    if split.rows != rows:
        raise ValueError(f"{name} must {rule} the number of rows, {rows}, got {split.rows}")
    return split


def split_steps(rows: int, lengths: object, offsets: object = None) -> Split:
    """The same, where by default each sequence has one row, as in a decoding step."""
    if lengths is None and offsets is None:
        return Split("offsets", np.arange(rows + 1, dtype=INT64), False)
    return split_rows(rows, lengths, offsets)


def entry_lengths(name: str, value: object, entries: int, limit: int) -> Split:
    """The real length of each entry of a batch that is padded to `limit`."""
    split = split_by(name, value, are_lengths=True)
    if split.count != entries:
        raise ValueError(f"{name} must have one length per entry, {entries}, got {split.count}")
    if split.longest > limit:
        raise ValueError(f"{name} must be at most the padded length, {limit}, got {split.longest}")
    return split


def lengths_of(split: Split) -> Array:
    """The length of each sequence."""
    offsets = np.frombuffer(split.buffer, INT64)
    lengths: Array = offsets[1:] - offsets[:-1]
    return lengths
