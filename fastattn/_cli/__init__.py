"""The `fastattn` command: its arguments, and how it ends."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from fastattn._cli import commands
from fastattn._cli.formats import FORMATS

FAILED, INTERRUPTED, PIPE_CLOSED = 1, 130, 141  # the last two as a shell reports the signals


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _parser().parse_args(argv)
    # Unwind on `kill` as on Ctrl-C, so that a partial output is removed.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        args.run(args)
        if sys.stdout:  # None if it was closed
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # the hub's and the tokenizer's errors share no narrower base
        print(f"fastattn: error: {_one_line(error)}", file=sys.stderr)
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or type(error).__name__


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return name


def _parser() -> argparse.ArgumentParser:
    # No abbreviated flags: a later flag would make them ambiguous.
    parser = argparse.ArgumentParser(
        prog="fastattn", description="Embed and rerank text on a CPU.", allow_abbrev=False
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)

    info = command("info", "print the version, instruction set and thread count as JSON")
    info.set_defaults(run=commands.info)

    embed = command("embed", "write one embedding for each line or record")
    embed.set_defaults(run=commands.embed)
    _add_model_arguments(embed)
    _add_file_arguments(embed)
    prompt = embed.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="put this before every text")
    prompt.add_argument("--prompt-name", metavar="NAME", help="use this prompt of the checkpoint")

    rerank = command("rerank", "score each line or record against a query")
    rerank.set_defaults(run=commands.rerank)
    _add_model_arguments(rerank)
    rerank.add_argument("query", metavar="QUERY", help="what the texts should be relevant to")
    _add_file_arguments(rerank)
    rerank.add_argument(
        "--top", type=_positive, metavar="K", help="write only the best K texts, best first"
    )
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    add("--revision", metavar="REV", help="the model's branch, tag or commit")
    add("--quantize", choices=["int16", "int8"], help="permit integer arithmetic of this width")
    add("--max-length", type=_positive, metavar="N", help="tokens kept (default: the model's)")
    add("--threads", type=_positive, metavar="N", help="default: every available core")


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input", type=_file, metavar="FILE", help="lines or records (default: stdin)")
    add("-o", "--output", type=_file, metavar="FILE", help=".npy, or JSON Lines (default: stdout)")
    add("--format", choices=FORMATS, help="of the input (default: by its name, else lines)")
    add("--field", metavar="NAME", help="the field of a record that holds its text (text)")
    add("--encoding", type=_text_encoding, default="utf-8", help="of input without a BOM (utf-8)")


def _file(name: str) -> Path | None:
    return None if name == "-" else Path(name)
