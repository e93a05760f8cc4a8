"""The chat's line editor in a terminal, with no model behind it."""

import os
import sys

import pexpect

ECHO = """
from saliq.cli.chat_input import open_input
read_line = open_input(None)
while True:
    print("Read", repr(read_line()))
"""
UP, LEFT, BACKSPACE, ALT_ENTER = "\x1b[A", "\x1b[D", "\x7f", "\x1b\r"


def test_a_line_is_edited_recalled_and_continued():
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(sys.executable, ["-c", ECHO], 120, env=environment, encoding="utf-8") as tty:
        for keys, line in [
            (f"Hxllo{LEFT * 3}{BACKSPACE}e\r", "Hello"),
            (f"{UP}{ALT_ENTER}again\r", "Hello\nagain"),
        ]:
            tty.expect_exact("\x1b[?2004h")  # Bracketed paste is turned on as it starts to read.
            tty.send(keys)
            tty.expect(r"Read ('.*')\r\n")
            assert tty.match[1] == repr(line)
