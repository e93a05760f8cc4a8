import os
import re
import sys

import pexpect
import pytest
import torch
import transformers
from pictures import picture, save_picture, save_video
from serving.servers import PATIENCE
from tiny import save_tiny, tiny_model, tiny_tokenizer
from tiny_vila import save_tiny_vila
from tiny_vlm import save_tiny_vlm
from typer.testing import CliRunner

from saliq.cli import app
from saliq.core.errors import SettingsError
from saliq.engine.prompt import Prompter
from saliq.runtime.loading import SavedModel

STATISTICS = r"\[([\d,]+) tokens?, [\d.]+ tokens/s; read (\d+) in [\d.]+ s; context ([\d,]+) of"
UP, LEFT, BACKSPACE, ALT_ENTER = "\x1b[A", "\x1b[D", "\x7f", "\x1b\r"


def letters_only(folder):
    """Random bytes would not come back from the tokenizer as they were written."""
    tokenizer = tiny_tokenizer()
    others = [i for i in range(264) if not re.fullmatch("[a-z]", tokenizer.decode([i]))]
    place = folder / "llm" if (folder / "llm").exists() else folder
    config = transformers.GenerationConfig.from_pretrained(place)
    config.update(suppress_tokens=others, max_new_tokens=6)
    config.save_pretrained(place)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return letters_only(save_tiny(tmp_path_factory.mktemp("letters")))


def chat(folder, lines, *options):
    return CliRunner().invoke(app, ["chat", str(folder), "--device", "cpu", *options], input=lines)


def replies_to(folder, questions, earlier=()):
    """What transformers answers, reading the whole conversation each time."""
    model, prompter = SavedModel(folder).load(None, torch.device("cpu")), Prompter(folder)
    messages = [{"role": role, "content": content} for role, content in earlier]
    for question in questions:
        messages.append({"role": "user", "content": question})
        tokens = model.generate(**prompter.encode(messages).inputs(model))[0, -6:]
        messages.append({"role": "assistant", "content": prompter.tokenizer.decode(tokens)})
    return [message["content"] for message in messages if message["role"] == "assistant"]


def tokens_read(result):
    return [int(read) for _, read, _ in re.findall(STATISTICS, result.stderr)]


def test_the_tenth_turn_reads_no_more_than_the_second(folder):
    questions = [f"Question {number}" for number in range(10)]
    result = chat(folder, "\n".join([*questions, "/reset", "Question 0"]), "--system", "Be brief")
    expected = replies_to(folder, questions, [("system", "Be brief")])
    assert result.stdout.split() == [*expected, expected[0]]
    assert tokens_read(result) == [48, *[32] * 9, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_from_a_windows_file(folder, encoding):
    result = chat(folder, "Héllo\r\n\r\n//reset\r\n/usr/bin?\r\n/exit\r\nUnread".encode(encoding))
    assert result.stdout.split() == replies_to(folder, ["Héllo", "/reset", "/usr/bin?"])


def test_a_full_context_forgets_the_oldest_and_says_so(folder):
    questions = [f"Q{number}" for number in range(7)]
    result = chat(folder, "\n".join(questions), "--max-context", "180", "--system", "Hm")
    assert result.stderr.count("The context is full, so the model forgets the 3 oldest") == 1
    replies = result.stdout.split()
    kept = [("system", "Hm"), ("user", "Q3"), ("assistant", replies[3])]
    assert replies[3:] == replies_to(folder, questions[4:], kept)


def test_a_reply_that_meets_the_end_of_the_context(folder):
    result = chat(folder, "a" * 20 + "\nb", "--max-context", "44")
    assert [len(reply) for reply in result.stdout.split()] == [4, 6]
    assert "cut off: the context is full" in result.stderr
    assert "forgets the oldest exchange." in result.stderr


def test_sampling_flags(folder):
    def reply(*options):
        return chat(folder, "Hi", *options).stdout

    sampled = reply("--temperature", "2", "--seed", "1")
    assert sampled == reply("--temperature", "2", "--seed", "1") != reply()
    assert reply("--temperature", "2", "--top-k", "1") == reply("--min-p", "1") == reply()


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ("/image a.png", [], "reads only text"),
        ("/rest", [], "no command /rest"),
        (b"\xff", [], "UTF-8"),
        ("a" * 600, [], "The message is too long"),
        ("a" * 10**6, [], "1,000,000 characters"),
        ("", ["--system", "a" * 600], "--system is too long"),
        ("", ["--max-context", "513"], "the model's 512"),
        ("", ["--top-k", "-1"], "--top-k"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(folder, lines, options, message):
    error = chat(folder, lines, *options).exception
    assert isinstance(error, SettingsError)
    assert message in str(error)


def test_a_model_without_a_chat_template(tmp_path):
    (save_tiny(tmp_path) / "chat_template.jinja").unlink()
    assert "saliq generate" in str(chat(tmp_path, "Hi").exception)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "vila"])
def test_pictures_stay_in_the_cache(tmp_path, family):
    model = tmp_path / "model"
    letters_only(
        save_tiny_vila(model, dtype=torch.float32)
        if family == "vila"
        else save_tiny_vlm(model, family)
    )
    first, second = save_picture(tmp_path / "my cat.png"), save_picture(tmp_path / "it's.png", 1)
    result = chat(model, f'/image {first}\nWhat?\nWhy?\n/image "{second}" And this?\nWhy?')
    questions = [[picture(), "What?"], "Why?", [picture(1), "And this?"], "Why?"]
    assert result.stdout.split() == replies_to(model, questions)
    assert tokens_read(result)[1::2] == [26, 26]


def test_video(tmp_path):
    pytest.importorskip("av")
    model = letters_only(save_tiny_vlm(tmp_path / "model", "qwen2_5_vl"))
    path = save_video(tmp_path / "clip.mp4")
    result = chat(model, f"/video {path} What?\nWhy?")
    questions = [[Prompter(model).read_video(path), "What?"], "Why?"]
    assert result.stdout.split() == replies_to(model, questions)


def save_parrot(folder):
    """Answers "ok". After a "!" it writes a terminal's escape character for ever."""
    encode = tiny_tokenizer().encode
    model = tiny_model(max_position_embeddings=10**6)
    habits = {
        "] o": 50,
        "] ok": 50,
        "] ok<|endoftext|>": 50,
        "!\n[assistant] \x1b": 99,
        "\x1b\x1b": 99,
    }
    model.generation_config.sequence_bias = [[encode(a), float(b)] for a, b in habits.items()]
    return save_tiny(folder, model=model)


class Terminal:
    def __init__(self, *arguments):
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        command = ["-m", "saliq", "chat", *map(str, arguments)]
        self.process = pexpect.spawn(
            sys.executable, command, PATIENCE, env=environment, encoding="utf-8"
        )

    def type(self, keys, awaited=None):
        # The editor turns on bracketed paste as it starts to read.
        self.process.expect_exact("\x1b[?2004h")
        self.process.send(keys)
        if awaited:
            self.process.expect(awaited)

    def statistics(self):
        self.process.expect(STATISTICS)
        return [int(number.replace(",", "")) for number in self.process.match.groups()]


@pytest.mark.slow
def test_in_a_terminal(tmp_path):
    history = tmp_path / "history"
    terminal = Terminal(save_parrot(tmp_path / "model"), "--history", history)
    with terminal.process as process:
        terminal.type(f"Hxllo{LEFT * 3}{BACKSPACE}e\r", "ok\r\n")
        assert terminal.statistics() == [3, 25, 28]
        terminal.type(f"{UP}{ALT_ENTER}again\r")
        assert terminal.statistics() == [3, 32, 62]

        terminal.type("Go!\r", re.escape(r"\x1b" * 3))
        process.sendintr()
        process.expect("Stopped.")
        assert "\x1b" not in process.before
        *_, length = terminal.statistics()
        terminal.type("More\r")
        assert terminal.statistics() == [3, 26, length + 28]

        terminal.type("Never mind\x03")
        terminal.type("/image a.png\r", "Error: This model reads only text")
        terminal.type("/help\r", "/video FILE")
        terminal.type("/reset\r", "new conversation")
        terminal.type("\x1b[200~Two\rlines\x1b[201~\r")
        assert terminal.statistics() == [3, 22, 32]  # "[user] " is still cached.
        terminal.type("\x04", pexpect.EOF)
        assert process.wait() == 0
    assert "+Hello\n+again\n" in history.read_text()
    assert history.stat().st_mode & 0o077 == 0
