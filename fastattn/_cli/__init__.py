"""The `fastattn` command: its subcommands, its arguments, and how it ends."""

import argparse
import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import fastattn
from fastattn._cli.reading import FORMATS, batches, read_texts
from fastattn._cli.writing import (
    is_npy,
    open_output,
    protect_output,
    refuse_input_as_output,
    write_hits,
    write_json_lines,
    write_npy,
)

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


def _info(_: Namespace) -> None:
    try:
        version = metadata.version("fastattn")
    except metadata.PackageNotFoundError:  # a checkout that was built in place
        version = None
    print(json.dumps({"version": version, **fastattn.info()}))


def _embed(args: Namespace) -> None:
    from fastattn.models import Embedder  # an extra, which `info` does without

    write = write_npy if is_npy(args.output) else write_json_lines
    with _files(args) as (texts, output):
        model = _load(Embedder, args)
        blocks = (
            model.encode(batch, prompt=args.prompt, prompt_name=args.prompt_name) for batch in texts
        )
        write(blocks, output)


def _rerank(args: Namespace) -> None:
    from fastattn.models import Reranker

    if args.top and is_npy(args.output):
        raise ValueError("--top writes JSON Lines, so --output cannot be a .npy file")
    write = write_npy if is_npy(args.output) else write_json_lines
    with _files(args) as (texts, output):
        model = _load(Reranker, args)
        if args.top:
            documents = chain.from_iterable(texts)
            hits = model.rank(args.query, documents, top_k=args.top, return_documents=True)
            write_hits(hits, output)
        else:
            blocks = (model.predict([(args.query, text) for text in batch]) for batch in texts)
            write(blocks, output)


def _load(kind: Any, args: Namespace) -> Any:
    if args.threads:
        fastattn.set_num_threads(args.threads)
    return kind.from_pretrained(
        args.model, revision=args.revision, quantize=args.quantize, max_length=args.max_length
    )


@contextmanager
def _files(args: Namespace) -> Iterator[tuple[Iterator[list[str]], BinaryIO]]:
    """Batches of input texts, and the output. Both are opened before a model is fetched."""
    refuse_input_as_output(args.input, args.output)
    with ExitStack() as stack:
        source = stack.enter_context(args.input.open("rb")) if args.input else sys.stdin.buffer
        output = stack.enter_context(open_output(args.output))
        texts = read_texts(source, args.input, args.format, args.field, args.encoding)
        if not args.force:
            texts = protect_output(args.output, args.command, texts)
        if sys.stderr and sys.stderr.isatty() and not (source.isatty() or output.isatty()):
            from tqdm import tqdm

            texts = iter(stack.enter_context(tqdm(texts, unit=" texts", delay=2, leave=False)))
        yield batches(texts), output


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
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)

    info = command("info", "print the version, instruction set and thread count as JSON")
    info.set_defaults(run=_info)

    embed = command("embed", "write one embedding for each line or record")
    embed.set_defaults(run=_embed)
    _add_model_arguments(embed)
    _add_file_arguments(embed)
    prompt = embed.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="put this before every text")
    prompt.add_argument("--prompt-name", metavar="NAME", help="use this prompt of the checkpoint")

    rerank = command("rerank", "score each line or record against a query")
    rerank.set_defaults(run=_rerank)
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
    add("--format", choices=FORMATS, help="of the input (default: by its name or its start)")
    add("--field", metavar="NAME", help="the field of a record that holds its text (text)")
    add("--encoding", type=_text_encoding, default="utf-8-sig", help="of the input (UTF-8)")
    add("--force", action="store_true", help="replace the output file, whatever it holds")


def _file(name: str) -> Path | None:
    return None if name == "-" else Path(name)
