"""What each subcommand does."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from itertools import chain
from typing import Any, BinaryIO, cast

import numpy as np

import fastattn
from fastattn._cli.corpus import read_texts
from fastattn._cli.destination import open_output, refuse_input_as_output
from fastattn._cli.formats import check_output_name, input_format
from fastattn._cli.reading import batches
from fastattn._cli.writing import is_npy, write_json_lines, write_npy
from fastattn._core.checks import Array


def info(_: Namespace) -> None:
    try:
        version = metadata.version("fastattn")
    except metadata.PackageNotFoundError:  # a checkout that was built in place
        version = None
    print(json.dumps({"version": version, **fastattn.info()}))


def embed(args: Namespace) -> None:
    from fastattn.models import Embedder  # an extra, which `info` does without

    with _session(args) as (texts, output):
        model = Embedder.from_pretrained(args.model, **_model_options(args))
        blocks = (
            model.encode(batch, prompt=args.prompt, prompt_name=args.prompt_name) for batch in texts
        )
        _write_rows(blocks, output, args)


def rerank(args: Namespace) -> None:
    from fastattn.models import Reranker

    if args.top and is_npy(args.output):
        raise ValueError("--top writes JSON Lines, so --output cannot be a .npy file")
    with _session(args) as (texts, output):
        model = Reranker.from_pretrained(args.model, **_model_options(args))
        if args.top:
            documents = chain.from_iterable(texts)
            hits = model.rank(args.query, documents, top_k=args.top, return_documents=True)
            scores = _finite(np.array([hit["score"] for hit in hits], np.float32))
            for hit, score in zip(hits, scores, strict=True):
                row = {
                    "line": hit["corpus_id"] + 1,
                    "score": float(str(score)),
                    "text": hit["text"],
                }
                output.write(f"{json.dumps(row)}\n".encode())
        else:
            blocks = (model.predict([(args.query, text) for text in batch]) for batch in texts)
            _write_rows(blocks, output, args)


def _model_options(args: Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "quantize": args.quantize, "max_length": args.max_length}


@contextmanager
def _session(args: Namespace) -> Iterator[tuple[Iterator[list[str]], BinaryIO]]:
    """Batches of input texts, and the output. Both open before a model is fetched."""
    if args.threads:
        fastattn.set_num_threads(args.threads)
    refuse_input_as_output(args.input, args.output)
    kind = input_format(args.input, args.format, args.field)
    check_output_name(args.output)
    with ExitStack() as stack:
        source = stack.enter_context(args.input.open("rb")) if args.input else sys.stdin.buffer
        output = stack.enter_context(open_output(args.output))
        texts = read_texts(cast(io.BufferedIOBase, source), kind, args)
        if sys.stderr.isatty() and not (source.isatty() or output.isatty()):
            from tqdm import tqdm

            texts = iter(stack.enter_context(tqdm(texts, unit=" texts", delay=2, leave=False)))
        yield batches(texts), output


def _write_rows(blocks: Iterator[Array], output: BinaryIO, args: Namespace) -> None:
    if is_npy(args.output):
        write_npy(blocks, output)
    else:
        write_json_lines(map(_finite, blocks), output)


def _finite(block: Array) -> Array:
    if not np.isfinite(block).all():
        raise ValueError("the model gave NaN or infinity, which JSON cannot hold")
    return block
