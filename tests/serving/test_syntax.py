"""Syntaxes of calls, without a model."""

import json

import pytest
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime.checkpoints import save_packed
from serving.servers import HELLO, serving
from serving.styles import CALLS, CODER, HERMES, TOOLS, WEATHER
from tiny import save_tiny, tiny_model
from transformers import AutoTokenizer

from saliq.engine.prompt import Prompter
from saliq.serving.parsing import ReplyForm, ReplyParser
from saliq.serving.syntax import call_syntax, thinking_syntax

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module", params=[HERMES, CODER], ids=["hermes", "coder"])
def style_and_form(request, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("style"))
    request.param.save_tokenizer(folder)
    prompter = Prompter(folder)
    calls = call_syntax(prompter, ["<|endoftext|>"])
    return request.param, ReplyForm(thinking_syntax(prompter), False, calls, {"weather": WEATHER})


def parsed(form, pieces):
    parser = ReplyParser(form)
    for piece in pieces:
        parser.add(piece, is_last=False)
    parser.add("", is_last=True)
    return [(block.kind, block.name, block.text) for block in parser.blocks]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(city=st.text(' \n"\\{}<>/a1é', max_size=12), size=st.integers(1, 9), data=st.data())
def test_a_reply_reads_the_same_however_it_is_cut(style_and_form, city, size, data):
    style, form = style_and_form
    calls = [("weather", {"city": city, "days": 2}), ("weather", {})]
    text = f"Wait <t\n{style.written(calls)}\nDone. "
    first, *middle, last = parsed(form, [text])
    assert (first, last) == (("text", "", "Wait <t"), ("text", "", "Done. "))
    assert [(name, json.loads(arguments)) for _, name, arguments in middle] == calls
    text = text[: data.draw(st.integers(0, len(text)))]
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert parsed(form, pieces) == parsed(form, [text])


@pytest.mark.slow
def test_granites_template_which_only_describes_calls(tmp_path):
    if not isinstance(try_to_load_from_cache(GRANITE, "tokenizer.json"), str):
        pytest.skip(f"{GRANITE} is not in the Hub's cache.")
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, local_files_only=True)
    save_packed(tmp_path, tiny_model(vocab_size=len(tokenizer)))
    tokenizer.save_pretrained(tmp_path)
    listed = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
    text = "<|tool_call|>" + json.dumps(listed, ensure_ascii=False)
    with serving(tmp_path, context=2048) as served:
        served.server.engine.scheduler.max_tokens = 2048
        # This is how the model itself writes them.
        own = "<tool_call>" + json.dumps(listed, ensure_ascii=False, sort_keys=True)
        with served.saying(own):
            whole = served.chat(tools=TOOLS, parallel_tool_calls=False, max_tokens=200)
        assert len(whole.choices[0].message.tool_calls) == 1
        for said, choice in ((own, "auto"), (text, "auto"), (text, "required")):
            with served.saying(said):
                whole = served.chat(tools=TOOLS, tool_choice=choice, max_tokens=200)
            message = whole.choices[0].message
            found = [call.function for call in message.tool_calls]
            assert [(one.name, json.loads(one.arguments)) for one in found] == CALLS
        assert text in served.prompt_for(messages=[*HELLO, message.to_dict()], tools=TOOLS)
