"""The command loses no file, whatever its streams, redirections and signals."""

import io
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fastattn
from fastattn._cli import main

from checkpoints import HIDDEN
from cli_cases import TEXTS
from support import not_on_windows

COMMAND = [sys.executable, "-m", "fastattn"]


@pytest.mark.parametrize("name", ["v.csv", "v.NPZ", "v.bin", "v.npy.gz", "v.json", "v.pt"])
def test_a_format_that_is_not_written_is_refused_before_the_model_loads(run, name):
    status, _, error = run("embed", "./absent", "-o", name, "--force")
    assert (status, list(Path().iterdir())) == (1, [])
    assert "files are not written" in error


@pytest.mark.parametrize("name", ["out.npy", "out.jsonl", "out"])
def test_even_an_earlier_output_needs_force(run, embedder, name):
    assert run("embed", embedder, "-o", name) == (0, [], "")
    first = Path(name).read_bytes()
    Path(name).chmod(0o600)
    mode = Path(name).stat().st_mode
    status, _, error = run("embed", embedder, "-o", name, stdin=b"cat")
    assert (status, Path(name).read_bytes(), "--force replaces it" in error) == (1, first, True)
    assert run("embed", embedder, "-o", name, "--force", stdin=b"cat") == (0, [], "")
    assert Path(name).stat().st_size < len(first)
    assert Path(name).stat().st_mode == mode


def test_a_users_file_is_refused_before_the_model_loads(run):
    Path("gold.jsonl").write_text('{"id": "q1", "score": 4.5}\n')
    np.save("mine.npy", np.ones((2, HIDDEN), np.float32))
    assert "--force replaces it" in run("rerank", "./absent", "cat", "-o", "gold.jsonl")[2]
    assert "--force replaces it" in run("embed", "./absent", "-o", "mine.npy")[2]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_at_the_last_moment_is_kept(run, embedder, monkeypatch, has_links):
    def link(source, target, real=os.link):
        if target.name == "taken":
            target.write_text("mine")
        if not has_links:
            raise PermissionError
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    assert "--force replaces it" in run("embed", embedder, "-o", "taken")[2]
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"taken": "mine"}
    assert run("embed", embedder, "-o", "free") == (0, [], "")
    assert len(Path("free").read_text().splitlines()) == len(TEXTS)


@pytest.mark.parametrize("name", ["newdir/", "newdir/."])
def test_a_folder_is_no_output(run, embedder, capsys, name):
    with pytest.raises(SystemExit, match="2"):
        run("embed", embedder, "-o", name)
    assert ("expected a file" in capsys.readouterr().err, list(Path().iterdir())) == (True, [])


def test_the_output_is_what_numpy_saves(run, embedder):
    run("embed", embedder, "-o", "out.npy")
    np.save(saved := io.BytesIO(), np.load("out.npy"))
    assert Path("out.npy").read_bytes() == saved.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "old.npy", "--force"], "standard input: line 4"),
        (["-i", "absent.txt", "-o", "new.npy"], "absent.txt: No such file"),
        (["-o", "absent/new.npy"], "absent: "),
        (["-i", "old.npy", "-o", "old.npy", "--force"], "is the input too"),
        (["--format", "jsonl", "-o", "new.npy"], "standard input: line 4"),
        (["-i", "old.npy", "--format=csv", "--field=a", "-o", "new.npy"], "no field 'a'"),
        (["-i", "old.npy", "--prompt-name", "unheard", "-o", "new.jsonl"], "unheard"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(run, embedder, arguments, message):
    Path("old.npy").write_text("old")
    status, _, error = run("embed", embedder, *arguments, stdin=b"a\nb\nc\n\xff\n")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"old.npy": "old"}


@pytest.fixture
def shell(tmp_path, embedder, reranker):
    """Run a line of bash beside a.txt, two links to it, a log and a link to standard output."""
    (tmp_path / "a.txt").write_text("a\nb\n")
    (tmp_path / "soft").symlink_to("a.txt")
    os.link(tmp_path / "a.txt", tmp_path / "hard")
    (tmp_path / "log").write_text("old\n")
    (tmp_path / "stdout.npy").symlink_to("/dev/stdout")
    commands = {"embed": ["embed", embedder], "rerank": ["rerank", reranker, "cat"]}
    functions = "".join(
        f'{name}() {{ {shlex.join(COMMAND + words)} "$@"; }}; ' for name, words in commands.items()
    )

    def shell(line):
        root = str(Path(fastattn.__file__).parents[1])
        return subprocess.run(
            ["bash", "-c", functions + line],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": root},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=False,
        )

    return shell


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed -o a.txt < a.txt", "a.txt is the input too"),
        ("embed -o soft < hard", "soft is the input too"),
        ("embed -i /dev/stdin -o hard < a.txt", "hard is the input too"),
        ("embed -o /dev/stdin < a.txt", "/dev/stdin is the input too"),
        ("embed -i a.txt >> a.txt", "standard output is the input too"),
        ("rerank --top 1 < a.txt 1<> soft", "standard output is the input too"),
        ("rerank -i a.txt -o /dev/fd/3 3>> a.txt", "/dev/fd/3 is the input too"),
        ("mkfifo fifo; embed -i fifo -o fifo", "fifo is the input too"),
        ("cat a.txt | embed -o a.txt", "a.txt exists and is not empty"),
        ("cat a.txt | rerank -o soft", "soft exists and is not empty"),
        ("embed -i a.txt -o /dev/stdin < log", "--force replaces it"),
        ("embed -i a.txt -o log 9<> log", "--force replaces it"),
        ("embed -i a.txt -o stdout.npy | cat; exit $PIPESTATUS", "not a file of its own"),
        ("embed -i a.txt -o log >> log", "--force replaces it"),
    ],
)
@not_on_windows("POSIX shell")
def test_no_name_or_redirection_loses_a_file(shell, tmp_path, line, message):
    result = shell(line)
    assert result.returncode == 1
    assert message in result.stderr.decode()
    assert {(tmp_path / name).read_text() for name in ("a.txt", "soft", "hard")} == {"a\nb\n"}
    assert (tmp_path / "log").read_text() == "old\n"


@pytest.mark.parametrize(
    "line",
    [
        "embed -o /dev/stdout >> log",
        "rerank --top 2 -o /dev/stderr 2>> log",
        "rerank -o /dev/fd/3 1<> log 3>> log",
        "embed -o /proc/self/fd/7 7>> log",
        "embed -o /dev/stdout | cat >> log",
        "mkfifo fifo; cat fifo >> log & embed -o fifo; wait",
    ],
)
@not_on_windows("POSIX shell")
def test_a_stream_keeps_what_it_held(shell, tmp_path, line):
    assert shell(f"exec < a.txt; {line}").returncode == 0
    old, *rows = (tmp_path / "log").read_text().splitlines()
    assert (old, len([json.loads(row) for row in rows])) == ("old", 2)


@pytest.mark.parametrize("unbuffered", ["1", ""])
@not_on_windows("POSIX shell")
def test_a_short_write_is_a_failure(shell, tmp_path, unbuffered):
    (tmp_path / "log").write_text("x" * 1000)  # one row crosses the limit of 1,024 bytes
    result = shell(f"ulimit -f 1; echo a | PYTHONUNBUFFERED={unbuffered} embed >> log")
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert b"File too large" in result.stderr


@not_on_windows("SIGHUP")
def test_nohup_is_obeyed(run):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    run("info")
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN


@not_on_windows("POSIX shell")
def test_standard_output_may_be_closed(shell, tmp_path):
    assert shell("embed -i a.txt -o rows >&-").returncode == 0
    assert len((tmp_path / "rows").read_text().splitlines()) == 2


@not_on_windows("way to replace an open file")
def test_an_empty_file_is_replaced(run, embedder):
    Path("out").touch()
    with Path("out").open() as held:  # as by `flock out fastattn ...`
        assert run("embed", embedder, "-o", "out") == (0, [], "")
        assert held.read() == ""
    assert len(Path("out").read_text().splitlines()) == len(TEXTS)


def test_a_device_may_be_input_and_output(run, embedder):
    assert run("embed", embedder, "-i", os.devnull, "-o", os.devnull) == (0, [], "")


@not_on_windows("sockets as standard streams")
def test_a_socket_may_be_input_and_output(embedder):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"a\n")
        ours.shutdown(socket.SHUT_WR)
        command = [*COMMAND, "embed", embedder, "-o", "/dev/stdout"]
        root = Path(fastattn.__file__).parents[1]
        subprocess.run(command, stdin=theirs, stdout=theirs, cwd=root, timeout=60, check=True)
        assert len(json.loads(ours.recv(1 << 16))) == HIDDEN


def test_ctrl_c_leaves_no_file(run, embedder, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    status = run("embed", embedder, "-o", "out.npy")[0]
    signal.signal(signal.SIGINT, previous)
    assert (status, list(Path().iterdir())) == (130, [])


def test_a_file_that_is_open_is_replaced_or_named_and_kept(run, embedder):
    Path("out").write_text("old")
    with Path("out").open():
        status, _, error = run("embed", embedder, "-o", "out", "--force")
    assert [path.name for path in Path().iterdir()] == ["out"]
    assert status == (Path("out").read_text() == "old") == (sys.platform == "win32")
    assert not status or f"{Path('out').resolve()}: " in error


def test_real_streams_and_names_ignore_the_code_page_and_its_line_ends(run, embedder):
    data = "café 東京\r\n\x1a\r\na dog\r\n".encode()  # Ctrl-Z would end a Windows text stream
    Path("東京 é.txt").write_bytes(data)
    assert run("embed", embedder, "-i", "東京 é.txt", "-o", "é 東京.jsonl") == (0, [], "")
    root = Path(fastattn.__file__).parents[1]
    output = subprocess.check_output([*COMMAND, "embed", embedder], input=data, cwd=root)
    assert output == Path("é 東京.jsonl").read_bytes()
    assert (output.count(b"\n"), output.count(b"\r")) == (3, 0)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@not_on_windows("way to send these signals")
def test_a_signal_leaves_no_file(embedder, tmp_path, name):
    number = signal.Signals[name]
    with subprocess.Popen(
        [*COMMAND, "embed", embedder, "-o", tmp_path / "out.npy"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        process.stdin.write(b"a\n" * 40_000)
        process.stdin.flush()
        while process.poll() is None and not any(p.stat().st_size for p in tmp_path.glob("*/*")):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.wait(60), process.stderr.read()) == (128 + number, b"")
    assert not list(tmp_path.iterdir())


def test_a_closed_pipe_is_quiet(embedder):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "embed", embedder], **pipes) as process:
        process.stdout.close()
        process.stdout = None  # or, on Windows, `communicate` would read it
        _, error = process.communicate(b"a\n", timeout=60)
    assert (process.returncode, error) == (141, b"")


@pytest.mark.parametrize(
    ("flags", "header", "row"),
    [([], b"", b"a\n"), ([], b"", b'{"text":"a"}\n'), (["--format=csv"], b"text\n", b"a\n")],
)
def test_an_open_pipe_gets_the_finished_batches(embedder, monkeypatch, capsys, flags, header, row):
    class OpenPipe(io.RawIOBase):
        """Where a real pipe would block, it notes the output so far, and ends."""

        data, output = io.BytesIO(header + row * 2100), None

        def readable(self):
            return True

        def readinto(self, buffer):
            if not (count := self.data.readinto(buffer)) and self.output is None:
                self.output = capsys.readouterr().out
            return count

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(pipe := OpenPipe())))
    assert main(["embed", embedder, *flags]) == 0
    assert (pipe.output.count("\n"), capsys.readouterr().out.count("\n")) == (2048, 52)
