import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from serving.servers import HELLO
from serving.styles import SWITCH


def held_to(schema):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return {"response_format": form, "max_tokens": 100}


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_schemas_hold_in_a_batch_and_leave_the_others_alone(served, monkeypatch, runs_ahead):
    def content(options):
        return served.chat(temperature=1.5, top_p=0.9, **options).choices[0].message.content

    plain = {"seed": 0, "max_tokens": 40}
    alone = content(plain)
    monkeypatch.setattr(served.server.engine, "runs_ahead", runs_ahead)
    requests = [plain, *(held_to(SWITCH) | {"seed": seed} for seed in range(5))]
    with ThreadPoolExecutor(6) as clients:
        first, *others = clients.map(content, requests)
    assert first == alone
    for text in others:
        jsonschema.validate(json.loads(text), SWITCH)
    assert len(set(others)) > 1


def test_the_clients_own_parsing(served):
    class Lamp(pydantic.BaseModel):
        colour: Literal["red", "grün"]
        is_on: bool | None

    whole = served.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Lamp)
    assert isinstance(whole.choices[0].message.parsed, Lamp)


def test_any_object_with_its_layout_but_no_endless_space(served):
    options = {"response_format": {"type": "json_object"}, "max_tokens": 50}
    text = '{\n  "a": [1, "é"]\n}'
    with served.saying(text + " and more"):
        choice = served.chat(**options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    with served.saying("{" + "\n" * 50):
        assert "\n\n" not in served.chat(**options).choices[0].message.content


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def chain(length):
    links = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_the_longest_chain_of_references(served):
    with served.saying("[[]]"):
        assert served.chat(**held_to(chain(249))).choices[0].message.content == "[[]]"


def alternatives(number):
    return {"anyOf": [{"required": [f"a{number}"]}, {"required": [f"b{number}"]}]}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (nested(64), "at most 64 deep"),
        ({"enum": list(range(30_000))}, "at most 131,072 bytes"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be held"),
        ({"type": "string", "pattern": "("}, "cannot be held"),
        ({"$ref": "#/$defs/none"}, "cannot be held"),
        ({"$ref": "#"}, "cannot be held"),
        ({"allOf": [alternatives(number) for number in range(40)]}, "cannot be held"),
        ({"properties": {str(number): True for number in range(1001)}}, "at most 1,000 members"),
        (chain(900), "at most 500 objects"),
    ],
)
def test_schemas_that_are_refused_quickly(served, schema, message):
    start = time.process_time()
    with pytest.raises(openai.BadRequestError, match=message):
        served.chat(**held_to(schema))
    assert time.process_time() - start < 3


@pytest.mark.slow
def test_a_schema_that_takes_too_long_to_compile(served):
    schema = {"allOf": [{"type": "string", "pattern": f"a{number}"} for number in range(1000)]}
    with pytest.raises(openai.BadRequestError, match="over 5 s to compile"):
        served.chat(**held_to(schema))


def test_references_are_never_opened(served, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for url in (path.as_uri(), f"http://127.0.0.1:{ours.getsockname()[1]}/a.json"):
            with pytest.raises(openai.BadRequestError, match="cannot be held"):
                served.chat(**held_to({"$ref": url}))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
