"""Turn a WAV file into text with Whisper or wav2vec2, sped up by `accelerate`.

    pip install 'fastattn[transformers]' scipy
    python examples/transcribe.py speech.wav
    python examples/transcribe.py speech.wav --model facebook/wav2vec2-base-960h --quantize int8

The real-time factor, on standard error, is the time taken over the length of the recording.
"""

import argparse
import struct
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import pipeline

from fastattn.integrations.torch import accelerate

RATE = 16000  # samples a second, for both families of models
WINDOW = 30  # seconds that a model hears at once


def read_wav(path: Path) -> NDArray[np.float32]:
    """One channel at RATE, between -1 and 1."""
    try:
        rate, samples = wavfile.read(path)
    except (ValueError, struct.error, UnboundLocalError) as error:  # the last: it has no samples
        raise ValueError(f"{path} is not an uncompressed WAV file: {error}") from None
    if not rate or len(samples) < rate / 10:
        raise ValueError(f"{path} has less than a tenth of a second of sound")
    sound = samples.reshape(len(samples), -1).mean(axis=1, dtype=np.float32)
    if samples.dtype.kind != "f":
        sound /= 2.0 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind == "u":
        sound -= 1
    return np.asarray(resample_poly(sound, RATE, rate), np.float32)


def transcribe(recogniser: Any, sound: NDArray[np.float32]) -> str:
    options: dict[str, Any] = {}
    if recogniser.model.config.model_type == "whisper":
        options["generate_kwargs"] = {"num_beams": 1}
        options["return_timestamps"] = len(sound) > WINDOW * RATE  # by which it moves its window
    elif len(sound) > WINDOW * RATE:
        options["chunk_length_s"] = WINDOW
    return str(recogniser(sound, **options)["text"]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Turn a WAV file into text")
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="openai/whisper-base", help="a Whisper or a wav2vec2")
    parser.add_argument("--quantize", choices=["int16", "int8"])
    options = parser.parse_args()
    try:
        sound = read_wav(options.file)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    recogniser = pipeline("automatic-speech-recognition", options.model, device="cpu")
    recogniser.model = accelerate(recogniser.model, options.quantize)
    start = time.perf_counter()
    print(transcribe(recogniser, sound))
    taken, length = time.perf_counter() - start, len(sound) / RATE
    print(
        f"real-time factor {taken / length:.3f}: {taken:.2f} s for {length:.1f} s", file=sys.stderr
    )


if __name__ == "__main__":
    main()
