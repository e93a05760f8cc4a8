"""What commands say before they import PyTorch."""

import subprocess
import sys

import pytest

_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from saliq.cli import main; main()"
COMMANDS = [
    *("quantize {} out", "convert {} out", "generate {} --prompt Hi", "eval {} --tasks wikitext"),
    *("chat {}", "serve {} --port 0", "bench {}", "inspect {}", "report {}"),
]


def said(command, path, folder):
    arguments = [sys.executable, "-c", _WITHOUT_TORCH, *command.format(path).split()]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True).stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_the_first_line_and_a_wrong_path_need_no_torch(tmp_path, command):
    assert said(command, "./gone", tmp_path) == "Error: No such folder: gone\n"
    assert said(command, "acme/otter", tmp_path).startswith("Opening acme/otter.\n")
