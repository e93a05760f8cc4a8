"""OpenAI's Responses and Anthropic's Messages, through their makers' clients."""

import json

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from pictures import picture
from serving.servers import HELLO, data_url, serving, showing
from serving.styles import CALLS, HERMES, SWITCH, TOOLS

REPLY = "<think>\nHm.\n</think>\n\nWait.\n" + HERMES.written(CALLS)
FUNCTIONS = [tool["function"] for tool in TOOLS]
RESPONSES_TOOLS = [{"type": "function", **one} for one in FUNCTIONS]
ANTHROPIC_TOOLS = [{"name": one["name"], "input_schema": one["parameters"]} for one in FUNCTIONS]
NEXT_TURN = [
    {"role": "system", "content": "Be brief"},
    *HELLO,
    {
        "role": "assistant",
        "content": "Wait.",
        "tool_calls": [{"id": "a", "function": {"name": n, "arguments": a}} for n, a in CALLS],
    },
    *[{"role": "tool", "tool_call_id": "a", "content": "Rain"}] * 2,
]


def anthropic_client(served, key="none"):
    return anthropic.Anthropic(base_url=served.url, api_key=key, max_retries=0)


def tokens_of_next_turn(served):
    return served.ask({"messages": NEXT_TURN, "tools": TOOLS}, "/tokenize")[1]["count"]


def test_responses(hermes):
    options = {"model": "tiny", "tools": RESPONSES_TOOLS, "instructions": "Be brief"}
    with hermes.saying(REPLY):
        whole = hermes.client.responses.create(input="Hello", **options)
    openai.types.responses.Response.model_validate(whole.to_dict())
    thought, _, *calls = whole.output
    assert (thought.content[0].text, whole.output_text) == ("Hm.", "Wait.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
        for call in calls
    ]
    with hermes.saying("Wet."):
        items = [*HELLO, *whole.output, *results]
        again = hermes.client.responses.create(input=items, max_output_tokens=2, **options)
    assert again.usage.input_tokens == tokens_of_next_turn(hermes)
    assert (whole.status, again.status, again.output_text) == ("completed", "incomplete", "We")


def test_streamed_responses(hermes):
    options = {"model": "tiny", "input": "Hello", "tools": RESPONSES_TOOLS}
    with hermes.saying(REPLY), hermes.client.responses.stream(**options) as stream:
        output = stream.get_final_response().output
    with hermes.saying(REPLY):
        events = list(hermes.client.responses.create(stream=True, **options))
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    texts = [""] * 4
    for number, event in enumerate(events):
        assert adapter.validate_python(event.to_dict()).sequence_number == number
        if event.type.endswith(".delta"):
            texts[event.output_index] += event.delta
    assert texts == ["Hm.", "Wait.", output[2].arguments, output[3].arguments]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert (done, events[-1].type) == (events[-1].response.output, "response.completed")


def test_schemas_in_both(hermes):
    form = {"type": "json_schema", "schema": SWITCH}
    with hermes.saying("{"):
        options = {"model": "tiny", "input": "Hello", "text": {"format": form | {"name": "a"}}}
        jsonschema.validate(
            json.loads(hermes.client.responses.create(**options).output_text), SWITCH
        )
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 200}
    options["thinking"] = {"type": "disabled"}
    with anthropic_client(hermes) as client:
        message = client.messages.create(output_config={"format": form}, **options)
        jsonschema.validate(json.loads(message.content[0].text), SWITCH)
        choice = {"type": "tool", "name": "switch"}
        message = client.messages.create(tools=ANTHROPIC_TOOLS, tool_choice=choice, **options)
        jsonschema.validate(message.content[0].input, SWITCH)


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "item_reference", "id": "a"}]},
    ],
)
def test_responses_need_no_stored_state_or_hosted_tool(served, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        served.client.responses.create(**{"model": "tiny", "input": "Hello"} | fields)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_messages(hermes, is_streamed):
    options = {"model": "tiny", "tools": ANTHROPIC_TOOLS, "system": "Be brief"}
    with anthropic_client(hermes) as client, hermes.saying(REPLY):
        if is_streamed:
            with client.messages.stream(messages=HELLO, max_tokens=400, **options) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(messages=HELLO, max_tokens=400, **options)
        anthropic.types.Message.model_validate(message.to_dict())
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
        assert message.usage.output_tokens == len(hermes.prompter.tokenizer.encode(REPLY)) + 1
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
        said = {"role": "assistant", "content": message.content}
        turns = [*HELLO, said, {"role": "user", "content": results}]
        counted = client.messages.count_tokens(messages=turns, **options)
    assert counted.input_tokens == tokens_of_next_turn(hermes)


def test_messages_stop_go_on_and_fail_in_anthropics_way(folder):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 8}
    with serving(folder, api_key="sesame") as served, anthropic_client(served, "sesame") as client:
        with served.saying("abcd"):
            message = client.messages.create(stop_sequences=["x", "c"], **options)
        assert (message.content[0].text, message.stop_sequence) == ("ab", "c")
        begun = [*HELLO, {"role": "assistant", "content": "Well"}]
        message = client.messages.create(**options | {"messages": begun})
        read = message.usage.cache_read_input_tokens, message.usage.input_tokens
        assert (read, message.stop_reason) == ((25, 4), "max_tokens")
        with pytest.raises(anthropic.NotFoundError) as failure:
            client.messages.create(**options | {"model": "other"})
        assert failure.value.body["error"]["type"] == "not_found_error"
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="sesam").messages.create(**options)


def test_images_in_both(seeing):
    url = data_url(picture())
    chat = seeing.chat(messages=showing(url))
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    items = [{"role": "user", "content": parts}]
    response = seeing.client.responses.create(model="tiny", input=items, max_output_tokens=8)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    with anthropic_client(seeing) as client:
        turns = [{"role": "user", "content": blocks}]
        message = client.messages.create(model="tiny", messages=turns, max_tokens=8)
    assert response.output_text == message.content[0].text == chat.choices[0].message.content
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert message.usage.cache_read_input_tokens == chat.usage.prompt_tokens - 1
    assert message.usage.input_tokens == 1
