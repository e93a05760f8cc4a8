import shutil

import pytest
from pictures import picture
from tiny import END, save_tiny
from transformers.utils import is_torchvision_available

from saliq.core.errors import ModelError, SettingsError
from saliq.engine.prompt import Prompter
from saliq.vision.videos import Video

CLIP = Video([picture(seed, (32, 24)) for seed in range(4)], [0, 3, 6, 9], 10, 5.0)


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("text"))


def shown(prompter, parts, system=None, raw=False):
    return prompter.tokenizer.decode(prompter.encode_turn(parts, system, raw).ids)


def test_a_text_model_takes_the_same_call_but_no_media(text_model):
    prompter = Prompter(text_model)
    assert not prompter.sees
    assert shown(prompter, ["H", "i"], "Be") == "[system] Be\n[user] Hi\n[assistant] "
    assert shown(prompter, ["Hi"], raw=True) == "Hi"
    refused = {
        "reads only text": ([picture(), "Hi"], None, False),
        "--raw turns it off": (["Hi"], "Be", True),
        "not valid UTF-8": (["\udcff"], None, False),
        "no start token": ([""], None, True),
        "not a dict": ([{"type": "image"}], None, False),
    }
    for message, arguments in refused.items():
        with pytest.raises(SettingsError, match=message):
            prompter.encode_turn(*arguments)


def test_the_start_token_comes_once(text_model):
    prompter = Prompter(text_model)
    tokenizer = prompter.tokenizer
    tokenizer.bos_token, tokenizer.add_bos_token = END, True
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    assert shown(prompter, ["Hi"]) == f"{END}[user] Hi\n[assistant] "
    assert (
        shown(prompter, ["Hi"], raw=True) == shown(prompter, [f"{END}Hi"], raw=True) == f"{END}Hi"
    )
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(SettingsError, match="template failed: No system role"):
        shown(prompter, ["Hi"], "Be")
    tokenizer.chat_template = None
    assert shown(prompter, [""]) == END


def test_the_processors_template_serves_text_and_images(llava):
    prompter = Prompter(llava)
    image = "<image>" * 16
    assert shown(prompter, ["Hi"]) == "[user] Hi\n[assistant] "
    assert shown(prompter, ["A", picture(), "B"]) == f"[user] A{image}B\n[assistant] "
    assert shown(prompter, [picture(), "B"], raw=True) == f"{image}B"


@pytest.mark.parametrize("model", ["llava", "vila"])
def test_a_typed_placeholder_stands_for_nothing(model, request):
    prompter = Prompter(request.getfixturevalue(model))
    assert shown(prompter, [picture(), "<ima", "ge>Hi"]) == shown(prompter, [picture(), "Hi"])
    assert shown(prompter, ["<im<image>age>"]) == shown(prompter, ["< image>"])


def test_without_a_video_processor_a_video_is_its_frames(llava):
    prompter = Prompter(llava)
    assert shown(prompter, [CLIP, "Hi"]) == shown(prompter, [*CLIP.frames, "Hi"])


def test_qwen_gets_a_video_with_or_without_torchvision(qwen):
    extras = Prompter(qwen).encode_turn([picture(), CLIP, "Hi"], None, False).extras
    if is_torchvision_available():
        assert extras["video_grid_thw"].tolist() == [[2, 6, 8]]
        assert extras["second_per_grid_ts"].tolist() == [1.0]
    else:
        assert extras["image_grid_thw"][1:].tolist() == [[1, 6, 8]] * 4


def test_text_still_works_when_the_processor_is_missing(llava, tmp_path):
    folder = shutil.copytree(llava, tmp_path / "a", ignore=shutil.ignore_patterns("*processor*"))
    prompter = Prompter(folder)
    assert shown(prompter, ["Hi"], raw=True) == "Hi"
    with pytest.raises(ModelError, match=r"preprocessor_config\.json"):
        shown(prompter, [picture(), "Hi"])
