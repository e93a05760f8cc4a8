"""The `saliq` program itself, in processes of its own where that matters."""

import json
import signal
import subprocess
import sys

import pexpect
import pytest
from runs import weight_bytes
from tiny import save_tiny

from saliq.cli import main

PROGRAM = [sys.executable, "-m", "saliq"]
SMALL = ["--samples", "4", "--seq-len", "64"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["saliq", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("words", [["--help"], ["quantize", "--help"], ["--version"]])
def test_help_does_not_import_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], *words], capture_output=True, text=True
    )
    assert done.returncode == 0 and "saliq" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not {"torch", "transformers"} & imported


@pytest.mark.slow
def test_killed_then_interrupted_then_finished(tmp_path, out, command):
    source = save_tiny(tmp_path / "source", num_hidden_layers=24)
    arguments = ["quantize", str(source), str(out), *SMALL]

    with subprocess.Popen([*PROGRAM, *arguments], stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("block 2/24") for line in run.stderr)
        run.kill()
    assert run.returncode == -signal.SIGKILL and not (out / "config.json").exists()

    # Tests that a shell runs in the background would hand on its deafness to Ctrl-C.
    terminal = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "timeout": 300}
    with pexpect.spawn(PROGRAM[0], PROGRAM[1:] + arguments, encoding="utf-8", **terminal) as run:
        run.expect("Resuming after block")
        run.expect(r"block \d+/24 +\d+:\d\d left +memory")
        run.sendintr()
        run.expect(pexpect.EOF)
        assert "The same command goes on" in run.before and "Traceback" not in run.before
    assert run.exitstatus == 130

    status, _, notes = command(*arguments)
    assert status == 0 and "Resuming after block" in notes and "\x1b" not in notes
    assert command("quantize", source, tmp_path / "whole", *SMALL)[0] == 0
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")
    status, _, notes = command(*arguments)
    assert status == 0 and "already finished" in notes


def test_json_and_inspect(source, out, command):
    plan = json.loads(command("inspect", source, "--json", *SMALL)[1])
    status, printed, _ = command("quantize", source, out, "--json", *SMALL)
    assert status == 0
    report = json.loads(printed)
    assert report == json.loads((out / "saliq-report.json").read_text())
    assert (plan["packed_layers"], plan["group_size"]) == (21, 64)
    assert plan["output_bytes"] == pytest.approx(sum(report["files"].values()), rel=0.15)
    assert "Held-out KL" in command("inspect", out)[1]


def test_error_is_one_line(source, out, command):
    status, printed, _ = command("quantize", source, out, "--group-size", "128")
    assert status.startswith("Error: Group size 128") and "\n" not in status
    assert not printed
