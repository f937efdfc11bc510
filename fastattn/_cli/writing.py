"""Results as .npy or JSON Lines."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastattn._core.checks import Array


def is_npy(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".npy"


def write_npy(blocks: Iterable[Array], file: BinaryIO) -> None:
    """Stack one or more blocks. NumPy pads the header so that the row count can grow in place."""

    def write_header(shape: tuple[int, ...]) -> None:
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)

    rows, row_shape = 0, None
    for block in blocks:
        if row_shape is None:
            row_shape = block.shape[1:]
            write_header((0, *row_shape))
        file.write(block.astype("<f4", copy=False).tobytes())
        rows += len(block)
    write_header((rows, *(row_shape or ())))


def write_json_lines(blocks: Iterable[Array], file: BinaryIO) -> None:
    """A number or an array a line, with the fewest digits that give the same float32 back."""
    for block in blocks:
        for row in block:
            text = f"[{','.join(map(str, row))}]" if row.ndim else str(row)
            file.write(f"{text}\n".encode())
        file.flush()
