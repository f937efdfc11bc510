"""The `fastattn` command: its subcommands, its arguments, and how it ends."""

import argparse
import errno
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import fastattn
from fastattn._cli import reading, writing

_ENDING_SIGNALS = "SIGTERM", "SIGHUP", "SIGBREAK"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status, which for a signal is what a shell reports."""
    args = _parser().parse_args(argv)
    for number in signal.Signals:  # unwind as on Ctrl-C, to remove a partial output; obey `nohup`
        if number.name in _ENDING_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        (_info if args.command == "info" else _run_model)(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # the hub's and the tokenizer's errors share no narrower base
        if _is_closed_pipe(error):
            return 141
        message = " ".join(str(error).split())
        if isinstance(error, OSError) and error.filename and error.strerror:
            message = f"{error.filename2 or error.filename}: {error.strerror}"
        print(f"fastattn: error: {message or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to one an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and not error.filename:
        return error.errno in (errno.EINVAL, errno.EPIPE)
    return isinstance(error, BrokenPipeError)


def _info(_: argparse.Namespace) -> None:
    # There is no version for a checkout that was built in place.
    version = next((x.version for x in metadata.distributions(name="fastattn")), None)
    with writing.open_output(None, force=False) as output:
        output.write(f"{json.dumps({'version': version, **fastattn.info()})}\n".encode())


def _run_model(args: argparse.Namespace) -> None:
    """Open the files, and only then fetch the model, which may take minutes."""
    from fastattn.models import Classifier, Embedder, Reranker  # an extra; `info` does without

    is_npy = args.output and args.output.suffix.lower() == ".npy"
    if is_npy and (args.top or args.id_field is not None):
        raise ValueError(f"{'--top' if args.top else '--id-field'} writes JSON Lines, not .npy")
    writing.refuse_input_as_output(args.input, args.output)
    with ExitStack() as stack:
        source = stack.enter_context(args.input.open("rb")) if args.input else sys.stdin.buffer
        out = stack.enter_context(writing.open_output(args.output, args.force))
        if args.threads:
            fastattn.set_num_threads(args.threads)
        options = {name: vars(args)[name] for name in ("revision", "quantize", "max_length")}
        kind: Any = {"embed": Embedder, "rerank": Reranker, "classify": Classifier}[args.command]
        model = kind.from_pretrained(args.model, **options)
        texts = reading.read_texts(source, args)
        if sys.stderr and sys.stderr.isatty() and not (source.isatty() or out.isatty()):
            from tqdm import tqdm

            texts = iter(stack.enter_context(tqdm(texts, unit=" texts", delay=2, leave=False)))
        run = partial(_compute, args, model)
        if args.top:
            writing.write_hits(model.rank(args.query, texts, args.top, return_documents=True), out)
        elif is_npy:
            writing.write_array(map(run, reading.batches(texts)), out)
        else:
            key, labels = "embedding" if kind is Embedder else "score", getattr(model, "labels", [])
            for batch in reading.batches(texts):
                writing.write_lines(batch, run(batch), out, key, labels)


def _compute(args: argparse.Namespace, model: Any, texts: list[str]) -> Any:
    if args.command == "embed":
        return model.encode(texts, prompt=args.prompt, prompt_name=args.prompt_name)
    return model.predict([(args.query, x) for x in texts] if args.command == "rerank" else texts)


def _parser() -> argparse.ArgumentParser:
    """No flag may be abbreviated, since a later flag would make that ambiguous."""
    about = "Embed, rerank and classify text on a CPU."
    parser = argparse.ArgumentParser("fastattn", description=about, allow_abbrev=False)
    parser.set_defaults(top=None)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    command = partial(subparsers.add_parser, allow_abbrev=False)
    command("info", help="print the version, instruction set and thread count as JSON")
    embed = command("embed", help="write one embedding for each line or record")
    rerank = command("rerank", help="score each line or record against a query")
    classify = command("classify", help="give each line or record a label")
    for add in embed.add_argument, rerank.add_argument, classify.add_argument:
        add("model", metavar="MODEL", help="a Hugging Face name, or a folder")
        add("--revision", metavar="REV", help="the model's branch, tag or commit")
        add("--quantize", choices=["int16", "int8"], help="permit integer arithmetic of this width")
        add("--max-length", type=_positive, metavar="N", help="tokens kept (default: the model's)")
        add("--threads", type=_positive, metavar="N", help="default: every available core")
        add("-i", "--input", type=_file, metavar="FILE", help="lines or records (default: stdin)")
        add("-o", "--output", type=_file, metavar="FILE", help=".npy or .jsonl (default: stdout)")
        add("--format", choices=reading.FORMATS, help="of the input (default: by name or line 1)")
        add("--field", action="append", metavar="NAME", help="holds the text; repeat to join some")
        add("--id-field", metavar="NAME", help="copy this field of each record to the output")
        add("--encoding", default="utf-8-sig", help="of the input (UTF-8)")
        add("--no-quoting", action="store_true", help='a " in a table is an ordinary character')
        add("--force", action="store_true", help="replace an output file that is not empty")
    prompt = embed.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="put this before every text")
    prompt.add_argument("--prompt-name", metavar="NAME", help="use this prompt of the checkpoint")
    rerank.add_argument("query", metavar="QUERY", help="what the texts should be relevant to")
    rerank.add_argument("--top", type=_positive, metavar="K", help="write only the best K texts")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _file(name: str) -> Path | None:
    if name.endswith(("/", "/.", os.sep)):  # which Path would drop
        raise argparse.ArgumentTypeError(f"expected a file, got the folder {name!r}")
    return None if name == "-" else Path(name)
