"""Who gets in, how many, and how it ends."""

import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from pictures import picture
from serving.servers import CHAT, HELLO, PATIENCE, answer_on, data_url, serving, showing, wait_until
from typer.testing import CliRunner

from saliq.cli import app
from saliq.core.errors import ResourceError, SettingsError
from saliq.engine.request import Request
from saliq.serving import limits

ENDLESS = {"messages": HELLO}


def load_of(served):
    return served.metric("saliq_running_replies"), served.metric("saliq_waiting_replies")


def test_a_key_guards_all_but_health_and_the_page(folder):
    with serving(folder, api_key="sesame") as served:
        assert served.chat().usage.completion_tokens == 8
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            served.client.with_options(api_key="sesam").models.list()
        paths = ("/health", "/", "/chat.js", "/metrics", "/v1/models", "/v1/models/tiny", CHAT)
        assert [served.ask(None, path, "GET")[0] for path in paths] == [200] * 3 + [401] * 4
        assert served.ask(ENDLESS, headers={"Authorization": "Bearer é"})[0] == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
    ],
)
def test_without_a_key_other_sites_are_kept_out(served, headers, status):
    assert served.ask(None, "/v1/models", "GET", headers)[0] == status


def test_bodies_that_are_too_large_or_too_slow(served, monkeypatch):
    assert served.ask(None, headers={"Content-Length": str(limits.BODY_BYTES + 1)})[0] == 413
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    status, body = served.ask(iter([b" " * 600] * 2))
    assert (status, body["error"]["code"]) == (413, "request_too_large")
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert served.ask(b"{", headers={"Content-Length": "2"})[0] == 408


def test_the_queue_fills_and_clients_that_leave_free_it(served):
    left = served.metric("saliq_requests_total", status="499")
    with served.dawdling():
        clients = [served.send(ENDLESS | {"stream": index % 2 == 0}) for index in range(8)]
        wait_until(lambda: load_of(served) == (4, 4))
        with pytest.raises(openai.RateLimitError, match="All 8 places") as refusal:
            served.chat()
        assert refusal.value.response.headers["retry-after"] == "1"
        for client in clients:
            client.close()
        wait_until(lambda: load_of(served) == (0, 0))
    assert served.metric("saliq_requests_total", status="499") == left + 8
    assert len(served.chat(n=8).choices) == 8


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_crowd_in_a_small_cache_gets_every_reply_whole(folder):
    def streamed(number):
        options = {"prompt": [9, 10 + number % 2] * 60, "max_tokens": 10, "logit_bias": {"0": -100}}
        chunks = served.client.completions.create(model="tiny", stream=number > 1, **options)
        return "".join(one.choices[0].text for one in (chunks if number > 1 else [chunks]))

    with serving(folder, max_batch=None, max_queue=1024, cache_bytes=1 << 19) as served:
        alone = [streamed(0), streamed(1)]
        with served.dawdling(), ThreadPoolExecutor(60) as pool:
            assert list(pool.map(streamed, range(2, 62))) == alone * 30
        assert served.metric("saliq_cached_tokens_total") > 50 * 100
        assert served.metric("saliq_kv_cache_pages", state="held") == 0
        assert served.metric("saliq_kv_cache_pages") == 8


def test_the_cache_limits_the_context(folder):
    with serving(folder, context=1000, cache_bytes=3 << 16) as served:
        assert served.client.models.list().data[0].max_model_len == 256
    with pytest.raises(ResourceError, match="too small"), serving(folder, cache_bytes=1000):
        pass


def test_the_queue_is_bounded_in_bytes(seeing_folder):
    request = {"messages": showing(data_url(picture()))}
    with serving(seeing_folder, context=1024, queue_bytes=100_000) as served:
        with served.dawdling():
            first = served.send(request)
            wait_until(lambda: load_of(served) == (1, 0))
            assert served.metric("saliq_queue_bytes") > 2 * len(json.dumps(request))
            status, body = served.ask(request | {"max_tokens": 1})
            assert (status, "100,000 bytes" in body["error"]["message"]) == (429, True)
            first.close()
            wait_until(lambda: served.metric("saliq_queue_bytes") == 0)
        assert served.ask(request | {"max_tokens": 1})[0] == 200


def test_a_client_that_stops_reading_loses_its_place(folder):
    request = ENDLESS | {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}
    with serving(folder, send_seconds=0.2, context=10**6, send_buffer=4096) as served:
        client = served.send(request | {"ignore_eos": True})
        wait_until(lambda: served.metric("saliq_requests_total", status="499") == 1)
        wait_until(lambda: load_of(served) == (0, 0))
        client.close()


def test_a_request_joins_and_leaves_a_running_batch(served):
    alone, rows = served.chat(logit_bias={"0": -100}), []
    with (
        served.dawdling(),
        served.hooked(lambda _, __, logits: rows.append(logits[..., 0].numel())),
    ):
        long = served.chat(stream=True, max_tokens=None)
        next(long)
        assert served.chat().choices == alone.choices
        long.close()
        wait_until(lambda: load_of(served) == (0, 0))
    assert rows.count(2) == 8


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(torch.OutOfMemoryError(), 503, "out of memory"), (KeyError("/private"), 500, "log says why")],
)
def test_a_failure_is_reported_and_outlived(served, error, status, message):
    passes = []

    def fail_later(*_):
        passes.append(1)
        if len(passes) > 2:
            raise error

    with served.hooked(fail_later):
        with pytest.raises(openai.APIError, match=message):
            list(served.chat(stream=True))
        with pytest.raises(openai.APIStatusError, match=message) as failure:
            served.chat(stream=True)
    assert failure.value.status_code == status
    assert served.chat().usage.completion_tokens == 8


def test_metrics_count_tokens(served):
    names = ("prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count")
    before = [served.metric(f"saliq_{name}") for name in names]
    served.chat()
    assert [
        served.metric(f"saliq_{name}") - was for name, was in zip(names, before, strict=True)
    ] == [25, 8, 1]


@pytest.mark.slow
def test_nothing_of_a_request_is_left(served):
    def streams():
        gc.collect()
        return sum(type(thing) is Request for thing in gc.get_objects())

    before = streams()
    for _ in range(5):
        served.chat(n=2)
        assert served.ask(ENDLESS | {"max_tokens": 999})[0] == 400
        served.send(ENDLESS).close()
        served.send(b"{", headers={"Content-Length": "9"}).close()
        with served.chat(stream=True, max_tokens=None) as abandoned:
            next(abandoned)
    wait_until(lambda: streams() <= before)
    assert len(served.chat(n=8).choices) == 8


def test_replies_that_outlast_the_drain_get_an_error(folder):
    with serving(folder, drain_seconds=0) as served, served.dawdling():
        whole, streamed = served.send(ENDLESS), served.chat(stream=True, max_tokens=None)
        wait_until(lambda: load_of(served) == (2, 0))
        served.server.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(streamed)
        assert answer_on(whole)[0] == 503
        served.thread.join(PATIENCE)
        assert not served.thread.is_alive()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_command_drains_on_sigterm(folder):
    arguments = [sys.executable, "-m", "saliq", "serve", folder, "--port", "0", "--max-batch", "2"]
    environment = os.environ | {"SALIQ_API_KEY": "sesame"}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            banner = next(line for line in process.stderr if line.startswith("Serving"))
            name, url = re.match(r"Serving (\S+) at (http://127\.0\.0\.1:\d+) ", banner).groups()
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
            # Two of the four are still waiting when the signal comes.
            options = {"n": 4, "max_tokens": 200, "logit_bias": {"0": -100}, "stream": True}
            chunks = client.completions.create(model=name, prompt="Hi", **options)
            process.send_signal(signal.SIGTERM)
            assert [chunk.choices[0].finish_reason for chunk in chunks].count("length") == 4
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def refusal_of(*options):
    result = CliRunner().invoke(app, ["serve", "no-such-model", *options])
    assert isinstance(result.exception, SettingsError)
    return str(result.exception)


def test_bad_options_are_refused_before_the_model_is_looked_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal_of("--port", str(taken.getsockname()[1]))
    assert "65535" in refusal_of("--port", "70000")
    assert "--host is empty" in refusal_of("--host", "")
    assert "6GiB" in refusal_of("--kv-cache-memory", "lots")
    assert "not empty" in refusal_of("--api-key", "")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert ".[serve]" in refusal_of()
