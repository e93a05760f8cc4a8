import base64
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from pictures import picture
from serving.servers import CHAT, HELLO, data_url, serving, showing
from tiny_vila import save_tiny_vila

from saliq.serving import limits

UNSUPPORTED = "unsupported_parameter"
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def generated(served, prompt, count=8):
    """The text and the log-probabilities that transformers gives."""
    options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    result = served.model.generate(**prompt.inputs(served.model), **options)
    tokens = result.sequences[0, len(prompt.ids) :]
    text = served.prompter.tokenizer.decode(tokens, skip_special_tokens=True)
    return text, torch.cat(result.logits).log_softmax(-1)


def text_of(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def test_models_and_health(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == 256
    assert served.ask(None, "/health", "GET") == (200, {"status": "ok"})
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny'"):
        served.chat(model="other")
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny'"):
        served.client.models.retrieve("org/other")


def test_a_reply_is_the_models(served):
    prompt = served.prompter.encode(HELLO)
    text, logprobs = generated(served, prompt)
    whole = served.chat(logprobs=True, top_logprobs=3)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (25, 33)
    entries = choice.logprobs.content
    found = torch.tensor([[other.logprob for other in one.top_logprobs] for one in entries])
    torch.testing.assert_close(found, logprobs.topk(3).values, atol=1e-4, rtol=0)
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)
    assert bytes(byte for one in entries for byte in one.bytes).decode(errors="replace") == text


def test_a_stream_adds_up_to_the_whole(served):
    served.chat()  # Both then find the prompt cached, and so round alike.
    whole = served.chat(logprobs=True)
    *chunks, last = served.chat(logprobs=True, **USAGE)
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * 8 + ["length"]
    assert text_of(chunks) == whole.choices[0].message.content
    assert [one.logprobs.content[0] for one in choices[1:]] == whole.choices[0].logprobs.content
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize(
    ("stop", "expected", "tokens"),
    [(None, "né 🙂 END.", 14), ("END", "né 🙂 ", 12), (["x", "🙂"], "né ", 8)],
)
def test_how_a_reply_stops(served, stop, expected, tokens):
    with served.saying("né 🙂 END."):
        whole = served.chat(stop=stop, max_tokens=None)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert whole.usage.completion_tokens == tokens
    with served.saying("né 🙂 END."):
        assert text_of(served.chat(stop=stop, max_tokens=None, stream=True)) == expected


def test_a_reply_ends_with_the_context(served):
    messages = [{"role": "user", "content": "a" * 230}]
    whole = served.chat(messages=messages, max_tokens=None, logit_bias={"0": -100})
    assert (whole.usage.total_tokens, whole.choices[0].finish_reason) == (256, "length")


def test_seeds_hold_among_other_clients(served):
    def sample(seed):
        return served.chat(temperature=1, seed=seed, max_tokens=20).choices[0].message.content

    alone = [sample(seed) for seed in range(-2, 4)]
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(sample, range(-2, 4))) == alone
    assert len(set(alone)) == 6
    several = served.chat(temperature=1, seed=0, max_tokens=20, n=3)
    texts = [choice.message.content for choice in several.choices]
    assert (texts[0], len(set(texts)), several.usage.prompt_tokens) == (alone[2], 3, 25)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(served):
    prompts = [served.prompter.encode_raw([text]) for text in ("Once", "Twice upon")]
    texts, logprobs = zip(*(generated(served, prompt, 16) for prompt in prompts), strict=True)
    create = served.client.completions.create
    whole = create(model="tiny", prompt=["Once", "Twice upon"], logprobs=0)
    openai.types.Completion.model_validate(whole.to_dict())
    assert tuple(choice.text for choice in whole.choices) == texts
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (14, 32)
    found = whole.choices[1].logprobs.token_logprobs
    assert found == pytest.approx(logprobs[1].amax(-1).tolist(), abs=1e-4)
    chunks = create(model="tiny", prompt=prompts[0].ids, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]
    with served.saying("aéb"):
        found = create(model="tiny", prompt="x", logprobs=1).choices[0].logprobs
    assert found.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert found.text_offset == [0, 1, 2, 2]


def test_what_clients_send_as_a_matter_of_course(served):
    reply = served.chat().choices[0].message
    said = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": reply.content},
        *HELLO,
    ]
    parts = [{"type": "text", "text": "Be brief"}]
    usual = served.chat(
        messages=[{"role": "developer", "content": parts}, *HELLO, reply.model_dump(), *HELLO],
        max_tokens=None,
        max_completion_tokens=8,
        tools=[],
        response_format={"type": "text"},
        frequency_penalty=0,
        user="someone",
    )
    assert usual.choices[0].message.content == generated(served, served.prompter.encode(said))[0]


@pytest.mark.parametrize(
    ("changes", "param", "code"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0].function", None),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools", UNSUPPORTED),
        ({"response_format": {"type": "json_schema"}}, "response_format", None),
        ({"temprature": 1}, "temprature", UNSUPPORTED),
        ({"best_of": 2}, "best_of", UNSUPPORTED),
        ({"messages": [HELLO[0] | {"nam": "a"}]}, "messages[0].nam", UNSUPPORTED),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages[0].role", None),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id", None),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]},
            "messages[0].content[0].text",
            None,
        ),
        ({"messages": [{"role": "user"}]}, "messages[0].content", None),
        (
            {"messages": [{"role": "user", "content": [{"type": "file"}]}]},
            "messages[0].content[0]",
            None,
        ),
        ({"messages": []}, "messages", None),
        (
            {"messages": showing("data:image/png;base64,")},
            "messages[0].content[0].image_url.url",
            None,
        ),
        (
            {"messages": [{"role": "user", "content": "a" * 250}]},
            "messages",
            "context_length_exceeded",
        ),
        (
            {"messages": [{"role": "user", "content": "a" * 10**7}]},
            "messages",
            "context_length_exceeded",
        ),
        ({"max_tokens": 232}, "messages", "context_length_exceeded"),
        ({"max_tokens": 0}, "max_tokens", None),
        ({"max_tokens": True}, "max_tokens", None),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", None),
        ({"temperature": "1"}, "temperature", None),
        ({"temperature": 3}, "temperature", None),
        ({"top_logprobs": 2}, "top_logprobs", None),
        ({"stream_options": {}}, "stream_options", None),
        ({"stop": ["a", "a" * 257]}, "stop[1]", None),
        ({"stop_token_ids": [264]}, "stop_token_ids", None),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens", None),
        ({"min_tokens": 232}, "messages", "context_length_exceeded"),
        ({"min_tokens": 3, "response_format": {"type": "json_object"}}, "min_tokens", None),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", None),
        ({"tool_choice": "required"}, "tools", None),
        ({"logit_bias": {"264": 1}}, "logit_bias", None),
        ({"n": 9}, "n", None),
        (
            {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "chat_template_kwargs.chat_template",
            None,
        ),
    ],
)
def test_a_refusal_names_the_parameter(served, changes, param, code):
    status, body = served.ask({"messages": HELLO} | changes)
    error = body["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)


@pytest.mark.parametrize("prompt", [[264], [-1], [], [[]], [1.5], 7, "", ["a"] * 17])
def test_impossible_prompts(served, prompt):
    status, body = served.ask({"prompt": prompt}, "/v1/completions")
    assert (status, body["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"messages": ',
        b"[" * 100_000,
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "top_p": 1e999}',
    ],
    ids=lambda body: repr(body[:30]),
)
def test_bodies_that_are_not_requests(served, body):
    status, answer = served.ask(body, "/v1/completions")
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_saved_by_a_windows_editor(served):
    body = '\ufeff{\r\n"prompt": "é", "max_tokens": 1\r\n}\r\n'.encode()
    assert served.ask(body, "/v1/completions")[1]["usage"]["prompt_tokens"] == 2


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), (CHAT, 405)])
def test_other_paths_and_methods(served, path, status):
    found, body = served.ask(None, path, "GET")
    assert (found, path in body["error"]["message"]) == (status, True)


def assert_images_reach_the_model(served):
    def sent(seed):
        return served.chat(messages=showing(data_url(picture(seed))), logprobs=True).choices[0]

    with ThreadPoolExecutor(2) as clients:
        choices = list(clients.map(sent, (0, 1)))
    for seed, choice in enumerate(choices):
        prompt = served.prompter.encode([{"role": "user", "content": [picture(seed), "What?"]}])
        text, logprobs = generated(served, prompt)
        assert choice.message.content == text
        best = logprobs[-1].max().item()
        assert choice.logprobs.content[-1].logprob == pytest.approx(best, abs=1e-4)
    assert choices[0].logprobs != choices[1].logprobs


def test_images(seeing):
    assert_images_reach_the_model(seeing)


def test_images_for_vila(tmp_path):
    with serving(save_tiny_vila(tmp_path), context=1024) as served:
        assert_images_reach_the_model(served)


def test_base64_as_tools_write_it(seeing):
    head, letters = data_url(picture()).split(",")
    raw = base64.b64decode(letters)
    spellings = [
        letters,
        base64.encodebytes(raw).decode(),
        base64.urlsafe_b64encode(raw).decode().rstrip("="),
    ]
    replies = [seeing.chat(messages=showing(f"{head},{one}"), logprobs=True) for one in spellings]
    assert replies[0].choices == replies[1].choices == replies[2].choices


def test_urls_and_paths_are_never_opened(seeing, tmp_path):
    path = tmp_path / "real.png"
    picture().save(path)
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{ours.getsockname()[1]}/a.png"):
            with pytest.raises(openai.BadRequestError, match="are not opened"):
                seeing.chat(messages=showing(url))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_images_that_are_refused(seeing, monkeypatch):
    url = data_url(picture())
    monkeypatch.setattr(limits, "PIXELS", 10_000)
    cases = {
        "not valid base64": [url + "*"],
        "cut short": [url[:202]],
        "not a JPEG": ["data:image/png;base64,aGVsbG8="],
        "at most 16 images": [data_url(picture(size=(8, 8)))] * 17,
        "10,000 pixels in all": [url] * 4,
    }
    for message, urls in cases.items():
        with pytest.raises(openai.BadRequestError, match=message):
            seeing.chat(messages=showing(*urls))
