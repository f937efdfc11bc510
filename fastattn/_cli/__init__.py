"""The `fastattn` command: its subcommands, its arguments, and how it ends."""

import argparse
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


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status, which for a signal is what a shell reports."""
    args = _parser().parse_args(argv)
    # Unwind on `kill` as on Ctrl-C, so that a partial output is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        (_info if args.command == "info" else _run_model)(args)
    except BrokenPipeError:  # Python flushes again at exit, and would complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:  # the hub's and the tokenizer's errors share no narrower base
        message = " ".join(str(error).split())
        if isinstance(error, OSError) and error.filename and error.strerror:
            message = f"{error.filename}: {error.strerror}"
        print(f"fastattn: error: {message or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _info(_: argparse.Namespace) -> None:
    installed = metadata.distributions(name="fastattn")  # none, for a checkout built in place
    version = next((package.version for package in installed), None)
    print(json.dumps({"version": version, **fastattn.info()}), flush=True)


def _embed(args: argparse.Namespace, model: Any, texts: list[str]) -> Any:
    return model.encode(texts, prompt=args.prompt, prompt_name=args.prompt_name)


def _rerank(args: argparse.Namespace, model: Any, texts: list[str]) -> Any:
    return model.predict([(args.query, text) for text in texts])


def _classify(_: argparse.Namespace, model: Any, texts: list[str]) -> Any:
    return model.predict(texts)


def _run_model(args: argparse.Namespace) -> None:
    """Open the files, and only then fetch the model, which may take minutes."""
    from fastattn import models  # an extra, which `info` does without

    kind: Any
    kind, compute = {
        "embed": (models.Embedder, _embed),
        "rerank": (models.Reranker, _rerank),
        "classify": (models.Classifier, _classify),
    }[args.command]
    top = vars(args).get("top")
    if writing.is_npy(args.output) and (top or args.id_field is not None):
        flag = "--top" if top else "--id-field"
        raise ValueError(f"{flag} writes JSON Lines, so --output cannot be a .npy file")
    writing.refuse_input_as_output(args.input, args.output)
    with ExitStack() as stack:
        source = stack.enter_context(args.input.open("rb")) if args.input else sys.stdin.buffer
        output = stack.enter_context(writing.open_output(args.output))
        if args.threads:
            fastattn.set_num_threads(args.threads)
        options = {name: vars(args)[name] for name in ("revision", "quantize", "max_length")}
        model = kind.from_pretrained(args.model, **options)
        texts = reading.read_texts(
            source, args.input, args.format, args.encoding, args.field or (), args.id_field
        )
        if not args.force:
            width = model.get_embedding_dimension() if args.command == "embed" else 0
            texts = writing.protect_output(args.output, args.command, width, texts)
        if sys.stderr and sys.stderr.isatty() and not (source.isatty() or output.isatty()):
            from tqdm import tqdm

            texts = iter(stack.enter_context(tqdm(texts, unit=" texts", delay=2, leave=False)))
        run, batches = partial(compute, args, model), reading.batches(texts)
        if top:
            writing.write_hits(model.rank(args.query, texts, top, return_documents=True), output)
        elif writing.is_npy(args.output):
            writing.write_array(map(run, batches), output, args.command)
        else:
            labels = getattr(model, "labels", ())
            for batch in batches:
                writing.write_lines(batch, run(batch), output, args.command, labels)


def _parser() -> argparse.ArgumentParser:
    # No abbreviated flags: a later flag would make them ambiguous.
    about = "Embed, rerank and classify text on a CPU."
    parser = argparse.ArgumentParser("fastattn", description=about, allow_abbrev=False)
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
        add("--format", choices=reading.FORMATS, help="of the input (default: by name or start)")
        add("--field", action="append", metavar="NAME", help="holds the text; repeat to join some")
        add("--id-field", metavar="NAME", help="copy this field of each record to the output")
        add("--encoding", default="utf-8-sig", help="of the input (UTF-8)")
        add("--force", action="store_true", help="replace the output file, whatever it holds")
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
    return None if name == "-" else Path(name)
