"""examples/transcribe.py, on synthesised speech."""

import re
import runpy
import wave
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.io import wavfile

from manual import ROOT

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/transcribe.py")))
SPEECH = ROOT / "tests/data/speech.wav"
SENTENCE = "the children went down to the river in the morning"
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["transcribe.py", *map(str, arguments)])
        example.main()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("model", [WHISPER, WAV2VEC2])
def test_int16_gives_the_transcript_of_float32(command, model):
    exact, rounded = (command(SPEECH, "--model", model, *x) for x in ([], ["--quantize=int16"]))
    assert rounded.out == exact.out
    assert words(exact.out) == SENTENCE
    assert re.search(r"real-time factor \d+\.\d+", rounded.err)


def test_speech_after_30_seconds_is_heard(command, tmp_path):
    rate, samples = wavfile.read(SPEECH)
    pause = np.zeros(30 * rate - len(samples), samples.dtype)
    wavfile.write(path := tmp_path / "long.wav", rate, np.concatenate([samples, pause, samples]))
    assert words(command(path, "--model", WHISPER, "--quantize=int16").out).count(SENTENCE) == 2


@pytest.mark.parametrize(
    ("rate", "channels", "width"), [(8000, 1, 1), (16000, 1, 2), (44100, 2, 3), (48000, 6, 4)]
)
def test_any_rate_channels_and_width(tmp_path, rate, channels, width):
    def tone(rate):
        return np.sin(2000 * np.arange(rate) / rate) / 2

    levels = np.rint((tone(rate) + (width == 1)) * 2 ** (8 * width - 1)).astype("<i4")
    with wave.open(str(path := tmp_path / "tone.wav"), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(levels.repeat(channels)[:, None].view(np.uint8)[:, :width].tobytes())
    np.testing.assert_allclose(example.read_wav(path)[50:-50], tone(16000)[50:-50], atol=0.01)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an uncompressed WAV"),
        (b"ID3 and an MP3", "not an uncompressed WAV"),
        (SPEECH.read_bytes()[:30], "not an uncompressed WAV"),
        (b"RIFF\x24\0\0\0" + SPEECH.read_bytes()[8:40] + bytes(4), "less than a tenth"),
    ],
    ids=["missing", "empty", "mp3", "cut", "silent"],
)
def test_a_bad_file_is_named(command, capsys, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(SystemExit):
        command(tmp_path / "bad.wav")
    printed = capsys.readouterr().err
    assert (message in printed, "bad.wav" in printed) == (True, True)
