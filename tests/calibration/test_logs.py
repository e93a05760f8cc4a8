"""Conversations as APIs log them and data sets spread them over columns: used, or named."""

import json

import pytest

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
CALLS = "{% for c in m.tool_calls %}({{ c.function.name }} ARGUMENTS){% endfor %}"
WALKS = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"
CITY = {"city": "Köln"}


def template(arguments=WALKS):
    return TURNS.replace("CALLS", CALLS).replace("ARGUMENTS", arguments)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "sky", "arguments": arguments}}


def logged(arguments):
    return [user("Q"), assistant(None, tool_calls=[call(arguments)])]


@pytest.mark.parametrize(
    ("printing", "shown"),
    [
        (WALKS, "city=Köln"),
        ("{{ c.function.arguments | tojson }}", '{"city": "Köln"}'),
        ("{{ '' + c.function.arguments }}", '{"city": "Köln"}'),
        ("{{ c.function.arguments }}", '{"city": "Köln"}'),
    ],
)
def test_arguments_read_alike_as_text_and_as_a_mapping(texts, make_tokenizer, printing, shown):
    tokenizer = make_tokenizer(template=template(printing))
    for arguments in (CITY, json.dumps(CITY), '{"city":"Köln"}', json.dumps(json.dumps(CITY))):
        assert texts([logged(arguments)], tokenizer) == [f"[user]Q[assistant](sky {shown})"]


def test_arguments_that_are_empty_or_cut_off(run, texts, make_tokenizer):
    tokenizer = make_tokenizer(template=template())
    data = [logged(""), logged('{"city": "Kö')]
    assert texts(data, tokenizer) == ["[user]Q[assistant](sky )"]
    assert run(data, tokenizer).notes[0].startswith("Skipped 1 conversation.")


RESULT = {"role": "tool", "content": "Rain"}
FLAT = {"name": "sky", "arguments": json.dumps(CITY)}
LOGS = {
    "calls as text": [assistant("", tool_calls=json.dumps([call(json.dumps(CITY))])), RESULT],
    "function_call": [
        assistant(None, function_call=FLAT),
        {"role": "function", "name": "sky", "content": "Rain"},
    ],
    "anthropic": [
        assistant([{"type": "tool_use", "id": "1", "name": "sky", "input": CITY, "text": None}]),
        user([{"type": "tool_result", "content": [{"type": "text", "text": "Rain"}]}]),
    ],
    "responses": [
        {"type": "function_call", "call_id": "1", **FLAT},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
    ],
    "sharegpt": [
        {"from": "function_call", "value": json.dumps({"name": "sky", "arguments": CITY})},
        {"from": "observation", "value": "Rain"},
    ],
    "gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "sky", "args": CITY}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "sky", "response": "Rain"}}]},
    ],
}


@pytest.mark.parametrize("name", LOGS)
def test_every_log_of_a_tool_gives_the_same_row(texts, make_tokenizer, name):
    data = [{"messages": [user("Q"), *LOGS[name], assistant("A")]}]
    rows = texts(data, make_tokenizer(template=template()))
    assert rows == ["[user]Q[assistant](sky city=Köln)[tool]Rain[assistant]A"]


def test_a_tools_data_is_shown_as_json(texts):
    for turn in (
        {"role": "tool", "content": CITY},
        user([{"type": "tool_result", "content": CITY}]),
    ):
        assert texts([[user("Q"), turn]]) == ['<s>[user]Q[tool]{"city": "Köln"}[assistant]']


def test_tools_are_described_to_the_template_in_one_form(texts, make_tokenizer):
    tokenizer = make_tokenizer(template="{{ tools[0].function.parameters.type }}" + template())
    schema = {"type": "object"}
    function = {"name": "sky", "parameters": json.dumps(schema)}
    for tool in ({"name": "sky", "input_schema": schema}, json.dumps({"function": function})):
        record = {"prompt": "Q", "completion": "A", "tools": [tool]}
        assert texts([record], tokenizer) == ["object[user]Q[assistant]A"]


@pytest.mark.parametrize(
    "record",
    [
        [user("Q"), assistant([{"type": "thinking", "thinking": "Hmm"}, {"text": "A"}])],
        [user("Q"), {"type": "reasoning", "summary": [{"text": "Hmm"}]}, assistant("A")],
        {"question": "Q", "reasoning": "Hmm", "answer": "A"},
        {"Question": "Q", "Complex_CoT": "Hmm", "Response": "A"},
        {
            "prompt": "Q",
            "response": [{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": "A"}],
        },
    ],
)
def test_thinking_is_used(texts, record):
    assert texts([record]) == ["<s>[user]Q[assistant]<think>\nHmm\n</think>\n\nA"]


@pytest.mark.parametrize(
    "history",
    [
        [["q", "a"]],
        '[["q", "a"]]',
        ["q", "a"],
        [user("q"), assistant("a")],
        [{"user": "q", "assistant": "a"}],
    ],
)
def test_history_comes_between_the_system_prompt_and_the_question(texts, history):
    record = {"instruction": "Q", "output": "A", "history": history, "system": "S"}
    assert texts([record]) == ["<s>[system]S[user]q[assistant]a[user]Q[assistant]A"]


NO = "No, not at all."


@pytest.mark.parametrize(
    ("record", "left_out"),
    [
        ({"problem": "Q", "solution": "A", "answer": "7", "level": 3}, "'answer'"),
        ({"query": "Q", "response": "A", "type": "sums"}, "'type'"),
        ({"prompt": "Q", "chosen": "A", "rejected": NO}, "'rejected'"),
        ({"prompt": "Q", "chosen": [user("Q"), assistant("A")], "rejected": NO}, "'rejected'"),
        ({"prompt": [user("Q")], "chosen": assistant("A"), "rejected": NO}, "'rejected'"),
        ({"chosen": [user("Q"), assistant("A")], "rejected": [assistant(NO)]}, "'rejected'"),
        ({"prompt": "Q", "response": "A", "history": "Long ago"}, "'history'"),
        ({"prompt": "Q", "response": "A", "context": {"page": NO}}, "'context'"),
        ({"messages": [user("Q"), assistant("A")], "reasoning": "Hmm"}, "'reasoning'"),
        ({"messages": [user("Q"), assistant("A")], "tools": "sky"}, "'tools'"),
        ([user("Q"), assistant([{"type": "redacted_thinking"}, "A"])], "'redacted_thinking'"),
        ([user([{"type": "input_audio", "data": "..."}, "Q"]), assistant("A")], "'input_audio'"),
        ([user("Q"), assistant("A", tool_calls=[call(CITY)])], "leaves out tool calls"),
        ([user("Q"), assistant("A", critique=NO)], "leaves out the field 'critique'"),
    ],
)
def test_what_is_not_used_is_named_once(run, texts, record, left_out):
    assert texts([record]) == ["<s>[user]Q[assistant]A"]
    notes = [note for note in run([record, record]).notes if " out" in note]
    assert len(notes) == 1
    assert left_out in notes[0]


def test_a_role_that_the_template_passes_over_is_named(run, make_tokenizer):
    tokenizer = make_tokenizer(
        template=template().replace("messages", "messages if m.role != 'tool'")
    )
    notes = run([[user("Q"), RESULT, assistant("A")]], tokenizer).notes
    assert "The chat template leaves out turns of the role 'tool'." in notes
    assert not any("leaves out" in note for note in run(None, tokenizer, samples=2).notes)


def test_calls_are_missed_though_the_list_of_tools_names_them(run, make_tokenizer):
    data = [{"messages": logged(CITY), "tools": [{"name": "sky"}]}]
    for turns, is_missed in [(TURNS.replace("CALLS", ""), True), (template(), False)]:
        notes = run(data, make_tokenizer(template="{{ tools | tojson }}" + turns)).notes
        assert ("The chat template leaves out tool calls." in notes) == is_missed


def test_calls_are_kept_in_plain_text(texts, make_tokenizer):
    rows = texts([logged(CITY)], make_tokenizer(template=None))
    assert rows == ['User: Q\n\nAssistant: {"name": "sky", "arguments": {"city": "Köln"}}']
