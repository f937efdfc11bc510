"""What the name of a file says about its format."""

import sys
from pathlib import Path

RECORDS = ("jsonl", "csv", "tsv")
FORMATS = ("lines", *RECORDS)
_UNREAD = {
    "Parquet": ("parquet", "pq"),
    "Arrow": ("arrow", "feather"),
    "Excel": ("xlsx", "xlsm", "xlsb", "xls"),
    "OpenDocument": ("ods",),
    "NumPy": ("npy", "npz"),
    "zip": ("zip",),
    "7z": ("7z",),
    "tar": ("tar", "tgz"),
    "bzip2": ("bz2",),
    "xz": ("xz",),
    "Zstandard": ("zst",),
}
_UNREAD_BY_SUFFIX = {suffix: name for name, suffixes in _UNREAD.items() for suffix in suffixes}
_UNWRITTEN = {"csv", "tsv", "json", "gz", "h5", "pkl", "pt", "safetensors", *_UNREAD_BY_SUFFIX}


def warn(message: str) -> None:
    if sys.stderr:  # if it was closed, `print` would write among the results
        print(f"fastattn: warning: {message}", file=sys.stderr)


def is_gzip(path: Path | None) -> bool:
    return _suffix(path) == "gz"


def input_format(path: Path | None, chosen: str | None, field: str | None) -> str:
    """One of FORMATS: the chosen one, or else the one that the name gives."""
    suffix = _suffix(Path(path.stem) if path and is_gzip(path) else path)
    if not chosen and (name := _UNREAD_BY_SUFFIX.get(suffix)):
        raise ValueError(f"{path}: {name} files are not read; give JSON Lines, CSV, TSV or lines")
    kind = chosen or (suffix if suffix in RECORDS else "lines")
    if kind == "lines" and field is not None:
        raise ValueError("--field needs records; pass --format jsonl, csv or tsv")
    if not chosen and suffix in ("json", "ndjson", "jl", "jsonlines"):
        warn(f"{path} is read as plain lines; for one JSON object a line, pass --format jsonl")
    return kind


def check_output_name(path: Path | None) -> None:
    if _suffix(path) in _UNWRITTEN - {"npy"}:
        warn(f"{path} will hold plain JSON Lines, despite its name; for an array, end it in .npy")


def _suffix(path: Path | None) -> str:
    return path.suffix[1:].lower() if path else ""
