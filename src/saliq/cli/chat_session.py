"""A chat's loop: commands, replies and Ctrl-C."""

import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from saliq.cli.chat_history import ChatHistory, ChatTurn
from saliq.cli.chat_input import ReadLine
from saliq.cli.replying import remark, show
from saliq.core.errors import SaliqError, SettingsError
from saliq.core.text import counted
from saliq.engine.core import Engine, run_request
from saliq.engine.request import TokenOutput
from saliq.vision.images import read_image

_HELP = """\
/image FILE [MESSAGE]  show a picture with your next message, or with this one
/video FILE [MESSAGE]  the same for a video
/reset                 start a new conversation
/exit                  leave, as Ctrl-D does
Ctrl-C stops a reply. Alt-Enter starts a new line. Begin a message with // to send one /."""
_ENDINGS = {
    "limit": "The reply was cut off. --max-new-tokens allows more.",
    "context": "The reply was cut off: the context is full.",
}
_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)
# As a terminal spells a file that is dropped on it: quoted, or with backslashes.
_FIRST_WORD = re.compile(r"""((?:'[^']*'|"[^"]*"|\\.|[^\s'"\\])+)(?:\s+(.*))?""", re.DOTALL)


class Session:
    def __init__(self, conversation: ChatHistory, engine: Engine) -> None:
        self._conversation, self._engine = conversation, engine

    def run(self, read_line: ReadLine) -> None:
        """Lines from a pipe end at the first that fails or is interrupted."""
        is_typed = sys.stdin.isatty()
        if is_typed:
            remark("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        while True:
            try:
                self._handle(read_line())
            except EOFError:
                return
            except (KeyboardInterrupt, SaliqError) as error:
                if not is_typed:
                    raise
                if isinstance(error, SaliqError):
                    remark(f"Error: {error}")

    def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.strip()):
            self._obey(command[1].lower(), command[2] or "")
        elif line.strip():
            self._answer(
                line.rstrip().removeprefix("/") if line.startswith("//") else line.rstrip()
            )

    def _obey(self, name: str, rest: str) -> None:
        if name in ("image", "video"):
            self._attach(name, rest)
        elif name not in ("reset", "exit", "quit", "help", "?"):
            raise SettingsError(f"There is no command /{name}. /help lists them.")
        elif rest:
            raise SettingsError(f"/{name} takes nothing after it.")
        elif name == "reset":
            self._conversation.reset()
            remark("A new conversation begins.")
        elif name in ("exit", "quit"):
            raise EOFError
        else:
            remark(_HELP)

    def _attach(self, kind: str, rest: str) -> None:
        prompter = self._conversation.prompter
        if not prompter.sees:
            raise SettingsError(f"This model reads only text, not {kind}s.")
        if not rest:
            raise SettingsError(f"/{kind} needs a file's name.")
        path, message = _path_and_message(rest)
        read = read_image if kind == "image" else prompter.read_video
        self._conversation.attachments.append(read(path))
        if message:
            self._answer(message)
        else:
            remark(f"The {kind} goes with your next message.")

    def _answer(self, text: str) -> None:
        start = time.perf_counter()
        turn = self._conversation.ask(text)
        if turn.forgotten:
            oldest = (
                f"{turn.forgotten} oldest exchanges" if turn.forgotten > 1 else "oldest exchange"
            )
            remark(f"The context is full, so the model forgets the {oldest}.")
        written: list[TokenOutput] = []
        times: list[float] = []
        try:
            with _deferred_interrupt() as is_interrupted, turn.reply_filter.showing(show) as write:
                for output in run_request(self._engine, turn.request, is_interrupted):
                    if not written:  # It belongs to the template, which writes it again.
                        output = replace(output, text=output.text.removeprefix(" "))
                    written.append(output)
                    times.append(time.perf_counter() - start)
                    write(output.text)
        except KeyboardInterrupt:
            pass  # A second Ctrl-C, which ends only the reply.
        finally:
            reply = "".join(output.text for output in written)
            self._conversation.record(turn, reply if written else None)
            show("\n")
        self._sum_up(turn, written, times)

    def _sum_up(self, turn: ChatTurn, written: list[TokenOutput], times: list[float]) -> None:
        reply = written[-1].reply if written else None
        if reply is None:
            remark("Stopped." if written else "Stopped. The message was not sent.")
        elif reply.ended_by in _ENDINGS:
            remark(_ENDINGS[reply.ended_by])
        if written:
            remark(_statistics(turn, times))
        if reply is None and not sys.stdin.isatty():
            raise KeyboardInterrupt


def _statistics(turn: ChatTurn, times: list[float]) -> str:
    request, count = turn.request, len(times)
    rate = (count - 1) / (times[-1] - times[0]) if count > 1 else 1 / times[0]
    return (
        f"[{counted(count, 'token')}, {rate:.1f} tokens/s; "
        f"read {len(request.prompt) - request.reused:,} in {times[0]:.2f} s; "
        f"context {len(request.prompt) + count:,} of {request.context:,}]"
    )


def _path_and_message(text: str) -> tuple[str, str]:
    words = _FIRST_WORD.fullmatch(text)
    if words is None or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return text, ""
    try:
        return shlex.split(words[1])[0], words[2] or ""
    except ValueError:
        return text, ""


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C waits for the forward pass, to keep the cache whole. A second does not."""
    interrupted = threading.Event()

    def take_note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    usual = signal.signal(signal.SIGINT, take_note)
    try:
        yield interrupted.is_set
    finally:
        signal.signal(signal.SIGINT, usual)
