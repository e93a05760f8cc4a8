"""Fields that other servers have taught clients to send."""

import pytest
import torch
from pictures import picture
from runtime.checkpoints import edit_json, save_packed
from serving.servers import HELLO, data_url, serving, showing
from serving.styles import Style, serving_in
from tiny import tiny_model

from saliq.core.errors import SettingsError
from saliq.engine.core import usable_context
from saliq.hf.config import read_config

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_fields_that_change_no_reply(served):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    hinted = served.chat(
        messages=[{"role": "user", "name": "Ann", "content": [part]}],
        metadata={"a": "b"},
        store=True,
        service_tier="auto",
        prompt_cache_key="a",
        safety_identifier="a",
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning_effort="low",
        stop="",
        extra_body={"best_of": 1, "chat_template_kwargs": {"enable_thinking": False}},
    )
    assert hinted.choices == served.chat().choices
    usage = served.chat(n=4).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


@pytest.mark.parametrize(
    ("fields", "start", "tokens", "reason"),
    [
        ({}, "abc", 4, "stop"),
        ({"ignore_eos": True}, "abc", 8, "length"),
        ({"min_tokens": 3}, "abc", 4, "stop"),
        ({"min_tokens": 5}, "abc", 6, "stop"),
        ({"stop": "b", "min_tokens": 2}, "abc", 4, "stop"),
        ({"stop": "b", "min_tokens": 1}, "a", 2, "stop"),
    ],
)
def test_what_ends_a_reply(served, fields, start, tokens, reason):
    with served.saying("abc"):
        whole = served.chat(extra_body=fields)
    assert whole.choices[0].message.content.startswith(start)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (tokens, reason)


def test_stop_tokens(served):
    fields = {"stop_token_ids": served.prompter.tokenizer.encode("c"), "ignore_eos": True}
    with served.saying("abcd"):
        choice = served.chat(extra_body=fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")


def test_what_reaches_the_template(tmp_path):
    template = "{{ mood }} {{ reasoning_effort }}"
    template += "{% for m in messages %} {{ m.name }}:{{ m.content }};{% endfor %}"
    with serving_in(Style(template), tmp_path) as served:
        request = {
            "messages": [HELLO[0] | {"name": "Ann"}, {"role": "assistant", "content": "Well"}],
            "chat_template_kwargs": {"mood": "calm"},
            "reasoning_effort": "low",
        }
        assert served.prompt_for(**request) == "calm low Ann:Hello; :Well;"
        request["continue_final_message"] = True
        assert served.prompt_for(**request) == "calm low Ann:Hello; :Well"
        count = served.ask(request, "/tokenize")[1]["count"]
        assert served.ask(request | {"max_tokens": 1})[1]["usage"]["prompt_tokens"] == count


def test_tokenize(served):
    found = served.ask({"prompt": "é", "return_token_strs": True}, "/tokenize")[1]
    tokens = served.prompter.tokenizer.encode("é")
    assert found == {"count": 2, "max_model_len": 256, "tokens": tokens, "token_strs": ["Ã", "©"]}
    assert served.ask({}, "/tokenize")[0] == served.ask({"tokens": [264]}, "/detokenize")[0] == 400


def test_low_detail_shrinks_an_image(seeing):
    def logprobs(image, detail):
        messages = showing(data_url(image))
        messages[0]["content"][0]["image_url"]["detail"] = detail
        [choice] = seeing.chat(messages=messages, logprobs=True, max_tokens=1).choices
        return choice.logprobs.content[0].logprob

    large = picture(size=(1024, 64))
    small = large.copy()
    small.thumbnail((512, 512))
    expected = pytest.approx(logprobs(small, "high"), abs=1e-5)  # The next one finds it cached.
    assert logprobs(large, "low") == expected != logprobs(large, "high")


def test_yarn_that_was_added_by_hand(tmp_path):
    save_packed(tmp_path, tiny_model("qwen2", max_position_embeddings=40))
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    edit_json(tmp_path / "config.json", rope_scaling=yarn)
    config = read_config(tmp_path)
    assert usable_context(config) == usable_context(config, 128) == 128
    with pytest.raises(SettingsError, match="model's 128"):
        usable_context(config, 129)
    with serving(tmp_path, context=128) as served:
        whole = served.chat(max_tokens=None, extra_body={"ignore_eos": True})
    assert whole.usage.total_tokens == 128


def scores_of(served, text):
    ids = torch.tensor(served.prompter.tokenizer.encode(text))
    with torch.no_grad():
        logprobs = served.model(ids[None]).logits[0, :-1].log_softmax(-1)
    return ids[1:], logprobs, logprobs.gather(1, ids[1:, None])[:, 0].tolist()


def test_echo(served):
    _, logprobs, expected = scores_of(served, "Once upon")
    options = {"model": "tiny", "prompt": "Once upon", "echo": True, "logprobs": 2}
    create = served.client.completions.create
    whole = create(max_tokens=0, n=2, **options)
    assert whole.usage.completion_tokens == 0
    for choice in whole.choices:
        found = choice.logprobs
        assert choice.text == "".join(found.tokens) == "Once upon"
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        best = [max(one.values()) for one in found.top_logprobs[1:]]
        assert best == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-4)
    (longer,) = create(max_tokens=3, **options).choices
    streamed = [chunk.choices[0] for chunk in create(max_tokens=3, stream=True, **options)]
    assert "".join(one.text for one in streamed) == longer.text
    offsets = [at for one in streamed for at in one.logprobs.text_offset]
    assert (offsets, len(offsets)) == (longer.logprobs.text_offset, 12)


def test_prompt_logprobs(served):
    ids, logprobs, expected = scores_of(served, served.prompt_for(messages=HELLO))
    first, *others = served.chat(extra_body={"prompt_logprobs": 1}).prompt_logprobs
    own = [one[str(token)] for one, token in zip(others, ids.tolist(), strict=True)]
    assert first is None
    assert [one["logprob"] for one in own] == pytest.approx(expected, abs=1e-4)
    assert own[0]["rank"] == logprobs[0].argsort(descending=True).tolist().index(ids[0]) + 1
    assert others[0][str(logprobs[0].argmax().item())]["rank"] == 1


@pytest.mark.slow
def test_lm_eval_scores_and_generates(served):
    pytest.importorskip("tenacity")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    url = f"{served.url}/v1/completions"
    model = LocalCompletionsAPI(url, "remote", model="tiny", batch_size=2, max_length=256)
    pairs = [("Once", " upon"), ("A", " b")]
    found = model.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    expected = [sum(scores_of(served, a + b)[2][-len(b) :]) for a, b in pairs]
    assert [score for score, _ in found] == pytest.approx(expected, abs=1e-3)
    request = Instance("generate_until", {}, ("Once", {"until": ["."], "max_gen_toks": 9}), 0)
    with served.saying(" more. No"):
        assert model.generate_until([request]) == [" more"]
