"""NVILA's time tokens are shown as seconds."""

import pytest
import transformers
from pictures import picture
from tiny_vila import save_tiny_vila
from typer.testing import CliRunner

from saliq.cli import app
from saliq.vision.vila.times import Timestamps

CONFIG = {"num_time_tokens": 100, "time_token_format": "<t{t}>"}


@pytest.mark.parametrize("size", [1, 2, 3, 99])
def test_however_the_reply_is_cut(size):
    reply, shown = "<t0>-<t37>, <t99><t150> a<b <t> <t1x <<t5> <t4", []
    with Timestamps.of(CONFIG, 20.0).showing(shown.append) as take:
        for start in range(0, len(reply), size):
            take(reply[start : start + size])
    assert "".join(shown) == "<0.0>-<7.47>, <20.0><20.0> a<b <t> <t1x <<1.01> <t4"


@pytest.mark.parametrize("change", [{"num_time_tokens": 0}, {"time_token_format": None}])
def test_most_models_have_none(change):
    assert Timestamps.of(CONFIG | change, 20.0) is None


def test_generate_and_chat(tmp_path):
    """The model can write only `<t37>`. The video is two seconds long."""
    folder = save_tiny_vila(tmp_path / "vila", llm={"vocab_size": 257}, **CONFIG)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "llm")
    tokenizer.add_tokens(["<t37>"])
    tokenizer.save_pretrained(folder / "llm")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "llm")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.update(suppress_tokens=[*range(len(tokenizer) - 1)], max_new_tokens=2)
    model.save_pretrained(folder / "llm")
    video = tmp_path / "a.gif"
    picture().save(
        video, append_images=[picture(n) for n in (1, 2, 3)], duration=500, save_all=True
    )

    def run(*command, lines=None):
        given = [command[0], str(folder), "--device", "cpu", *command[1:]]
        return CliRunner().invoke(app, given, input=lines, catch_exceptions=False).stdout

    assert run("generate", "--prompt", "When?", "--video", str(video)) == "<0.75><0.75>\n"
    assert run("generate", "--prompt", "When?") == "<t37><t37>\n"
    assert run("chat", lines=f"/video {video} When?\nAnd then?\n").count("<0.75><0.75>\n") == 2
