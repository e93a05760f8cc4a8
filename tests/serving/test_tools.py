import json

import jsonschema
import openai
import pytest
from serving.servers import HELLO
from serving.styles import CALLING, CALLS, GEMMA, HERMES, SWITCH, TOOLS, serving_in

from saliq.serving import limits

ROOM = {"max_tokens": 400}


@pytest.fixture(scope="module", params=CALLING)
def style(request):
    return CALLING[request.param]


@pytest.fixture(scope="module")
def calling(style, tmp_path_factory):
    with serving_in(style, tmp_path_factory.mktemp("calling")) as served:
        yield served


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def answer_to(served, text, **options):
    with served.saying(text):
        whole = served.chat(**ROOM | options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    return whole.choices[0]


def test_calls_are_streamed_and_go_back_into_the_prompt(calling, style):
    expected = CALLS if style.is_parallel else CALLS[:1]
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS, **ROOM}
    with (
        calling.saying(style.written(expected)),
        calling.client.chat.completions.stream(**options) as stream,
    ):
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (choice,) = stream.get_final_completion().choices
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (calls_of(choice), choice.finish_reason) == (expected, "tool_calls")
    assert not choice.message.content
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 10
    ids = [call.id for call in choice.message.tool_calls]
    assert len(set(ids)) == len(expected)
    results = [{"role": "tool", "tool_call_id": one, "content": "Rain"} for one in ids]
    prompt = calling.prompt_for(messages=[*HELLO, choice.message.to_dict(), *results], tools=TOOLS)
    for one in ids:
        prompt = prompt.replace(f', "id": "{one}"', "")
    assert style.written(expected) in prompt
    assert (prompt.count("Rain"), prompt.count("[tool] switch")) == (len(expected), 1)


def test_text_that_is_no_call_stays_text(calling):
    text = '{"name": "Ann", "parameters": {}} <tool_call> or [TOOL'
    choice = answer_to(calling, text, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_call_that_is_cut_short_does_not_look_whole(calling, style):
    text = style.written(CALLS[1:])
    length = len(calling.prompter.tokenizer.encode(text[: text.index("001")]))
    choice = answer_to(calling, text, tools=TOOLS, max_tokens=length)
    assert choice.message.tool_calls[0].function.arguments == '{"city": "75'
    assert choice.finish_reason == "length"


def test_a_named_tool_is_called_whatever_the_model_would_say(calling):
    named = {"type": "function", "function": {"name": "switch"}}
    options = {"tools": TOOLS, "tool_choice": named, "reasoning_effort": "none", **ROOM}
    whole = calling.chat(temperature=1, seed=0, n=2, **options)
    for choice in whole.choices:
        ((name, arguments),) = calls_of(choice)
        assert (name, choice.message.content) == ("switch", None)
        jsonschema.validate(arguments, SWITCH)


def test_grammars_let_good_replies_through(calling, style):
    expected = CALLS if style.is_parallel else CALLS[:1]
    required = answer_to(calling, style.written(expected), tools=TOOLS, tool_choice="required")
    assert calls_of(required) == expected
    single = {"tools": TOOLS, "parallel_tool_calls": False}
    assert calls_of(answer_to(calling, style.written(CALLS[::-1]), **single)) == CALLS[1:]
    assert answer_to(calling, "Just text.", **single).message.content == "Just text."


def test_a_strict_tool_gets_arguments_that_fit(calling, style):
    strict = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]
    wrong = style.written([("switch", {"room": "attic", "level": 77})])
    options = {"tools": strict, "parallel_tool_calls": False}
    ((_, arguments),) = calls_of(answer_to(calling, wrong, **options))
    jsonschema.validate(arguments, SWITCH)


def test_thinking_text_and_a_call(hermes):
    text = "<think>\nHm.\n</think>\n\nOne moment.\n" + HERMES.written(CALLS[1:])
    for options in ({}, {"parallel_tool_calls": False}):
        choice = answer_to(hermes, text, tools=TOOLS, **options)
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "One moment.")
        assert calls_of(choice) == CALLS[1:]


@pytest.mark.parametrize(
    "call",
    [
        '{"name":"weather","arguments":{"city":"75001"}}',
        '{"arguments": {"city": "75001"}, "name": "weather"}</tool_call>',
    ],
)
def test_calls_that_stray_from_the_template(hermes, call):
    choice = answer_to(hermes, "<tool_call>" + call, tools=TOOLS)
    assert (calls_of(choice), choice.message.content) == (CALLS[1:], None)


def test_with_no_choice_of_tools_the_model_hears_of_none(hermes):
    plain = hermes.prompt_for(messages=HELLO)
    assert hermes.prompt_for(messages=HELLO, tools=TOOLS, tool_choice="none") == plain


def test_thinking_that_the_prompt_begins_or_rules_out(hermes):
    message = answer_to(hermes, "Hm.</think>Yes", reasoning_effort="high").message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")
    with hermes.saying("Hm, and"):
        whole = hermes.chat(reasoning_effort="high", max_tokens=3)
    assert whole.choices[0].message.to_dict()["reasoning_content"] == "Hm,"
    assert whole.usage.completion_tokens_details.reasoning_tokens == 3
    assert hermes.prompt_for(messages=HELLO, reasoning_effort="none").endswith("</think>\n\n")


def test_a_schema_holds_after_the_thinking(hermes):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SWITCH}}
    message = answer_to(hermes, "<think>Hm.</think>No", response_format=form).message
    assert message.reasoning_content == "Hm."
    jsonschema.validate(json.loads(message.content), SWITCH)


def test_thinking_and_strings_between_special_tokens(tmp_path):
    text = '<|channel>thought\nHm é<channel|>Yes<|tool_call>call:weather{city:<|"|>a"},b:\n<|"|>,'
    text += 'more:{hours:[1,-2.5,<|"|>3<|"|>],metric:true}}<tool_call|>'
    arguments = {"city": 'a"},b:\n', "more": {"hours": [1, -2.5, "3"], "metric": True}}
    with serving_in(GEMMA, tmp_path) as served:
        for options in ({}, {"parallel_tool_calls": False}):
            choice = answer_to(served, text, tools=TOOLS, **options)
            assert (choice.message.reasoning_content, choice.message.content) == ("Hm é", "Yes")
            assert calls_of(choice) == [("weather", arguments)]
        with served.saying("<|channel>thought\nHm é<channel|>Yes"):
            deltas = [one.choices[0].delta.to_dict() for one in served.chat(stream=True, **ROOM)]
        with pytest.raises(openai.BadRequestError, match="Leave out `strict`"):
            served.chat(tools=[tool("a", strict=True)])
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm é"
    assert "".join(delta["content"] for delta in deltas) == "Yes"


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": [tool(f"t{n}") for n in range(limits.TOOLS + 1)]}, "at most 128"),
        ({"tools": [tool("a", description="a" * (1 << 20))]}, "1,048,576 characters"),
        ({"tools": [tool("a"), tool("a")]}, "same name"),
        ({"tools": [tool("a b")]}, r"tools\[0\].function.name"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "has no 'other'"),
        ({"tools": [tool("a", parameters={"type": "nothing"}, strict=True)]}, "cannot be held"),
    ],
)
def test_tools_that_are_refused(hermes, changes, message):
    with pytest.raises(openai.BadRequestError, match=message):
        hermes.chat(**changes)
