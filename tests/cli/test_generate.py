import os
import subprocess
import sys

import pytest
import torch
import transformers
from runtime.checkpoints import save_packed
from tiny import save_tiny, tiny_model, tiny_tokenizer
from typer.testing import CliRunner

from saliq.cli import app
from saliq.core.errors import ModelError, SettingsError


def generate(folder, *options, prompt="Hi"):
    arguments = ["generate", str(folder), "--prompt", prompt, "--device", "cpu", *options]
    return CliRunner().invoke(app, arguments)


def save_parrot(folder, text):
    """A model whose every token is `text`."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([text])
    token = tokenizer.convert_tokens_to_ids(text)
    model = tiny_model(vocab_size=token + 1)
    model.generation_config.suppress_tokens = list(range(token))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("is_packed", "options", "shown"),
    [
        (True, [], "[user] Hi\n[assistant] "),
        (True, ["--system", "Be brief"], "[system] Be brief\n[user] Hi\n[assistant] "),
        (False, ["--raw"], "Hi"),
    ],
)
def test_the_reply_is_the_models(tmp_path, is_packed, options, shown):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    unprintable = [i for i in range(264) if not tokenizer.decode([i]).isalnum()]
    model.generation_config.suppress_tokens = unprintable
    save_packed(tmp_path, model) if is_packed else save_tiny(tmp_path, model=model)
    tokens = model.generate(torch.tensor([tokenizer.encode(shown)]), max_new_tokens=8)[0, -8:]
    result = generate(tmp_path, "--max-new-tokens", "8", *options)
    assert (result.exit_code, result.stdout) == (0, tokenizer.decode(tokens) + "\n")
    stopped = "Stopped after 8 tokens. --max-new-tokens allows more."
    assert result.stderr.splitlines() == [f"Opening {tmp_path}.", stopped]


def test_output_stays_text(tmp_path):
    save_parrot(tmp_path, "[bold]a[/x] :smile:\x1b]0;title\x07\x9b2J\r\n\tb\x08")
    shown = r"[bold]a[/x] :smile:\x1b]0;title\x07\x9b2J" + "\n\tb\\x08\n"
    assert generate(tmp_path, "--max-new-tokens", "1").stdout == shown


def test_ctrl_c_ends_the_line_and_keeps_the_text(tmp_path, monkeypatch):
    def interrupt_at_the_second_token(self, ids, scores):
        if ids[0, -1] == scores.shape[1] - 1:
            raise KeyboardInterrupt
        return usual(self, ids, scores)

    kind = transformers.SuppressTokensLogitsProcessor
    usual = kind.__call__
    monkeypatch.setattr(kind, "__call__", interrupt_at_the_second_token)
    result = generate(save_parrot(tmp_path, "So far"))
    assert (result.exit_code, result.stdout) == (130, "So far\n")


@pytest.mark.slow
def test_a_closed_pipe_ends_it_silently(tmp_path):
    save_packed(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "saliq", "generate", tmp_path, "--prompt", "Hi"]
    result = subprocess.run([*command, "--device", "cpu"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.returncode == 141
    assert b"Error" not in result.stderr


def test_a_long_prompt_is_refused_before_loading(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    result = generate(save_tiny(tmp_path), "--raw", prompt="a" * 600)
    assert isinstance(result.exception, SettingsError)
    assert "600 tokens, and the model's context of 512" in str(result.exception)


def test_a_folder_without_a_tokenizer(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    result = generate(tmp_path)
    assert isinstance(result.exception, ModelError)
    assert "no tokenizer" in str(result.exception)
