"""A real server on loopback, in this process, whose model can be held up or told what to say."""

import base64
import http.client
import io
import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from saliq.engine.prompt import Prompter
from saliq.runtime.loading import SavedModel
from saliq.serving.listening import listen, url_of
from saliq.serving.server import Server, ServerSettings

PATIENCE = 120
SETTINGS = ServerSettings(("tiny",), context=256, max_batch=4, max_queue=4, drain_seconds=PATIENCE)
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def showing(*urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": "What?"}]}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Served:
    def __init__(self, folder, listener, settings):
        self.model = SavedModel(folder).load(torch.float32, torch.device("cpu"))
        self.prompter = Prompter(folder)
        self.server = Server(listener, self.model, self.prompter, settings)
        self.url, self.port = url_of(listener), listener.getsockname()[1]
        self.thread = threading.Thread(target=self.server.run, daemon=True)
        key = settings.api_key or "none"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def chat(self, **options):
        options = {"model": "tiny", "messages": HELLO, "max_tokens": 8} | options
        return self.client.chat.completions.create(**options)

    def send(self, body, path=CHAT, method="POST", headers=None):
        """Returns the connection, with the answer unread."""
        if isinstance(body, dict):
            body = json.dumps(body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, body, headers or {})
        return connection

    def ask(self, *arguments, **options):
        return answer_on(self.send(*arguments, **options))

    def metric(self, name, **labels):
        text = self.ask(None, "/metrics", "GET")[1]
        samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    @contextmanager
    def hooked(self, hook):
        with self.model.get_output_embeddings().register_forward_hook(hook):
            yield

    @contextmanager
    def saying(self, text):
        """For one reply at a time."""
        tokens = [*self.prompter.tokenizer.encode(text), 0]

        def dictate(_, __, logits):
            logits[..., tokens.pop(0) if tokens else 0] += 100

        with self.hooked(dictate):
            yield

    def prompt_for(self, **request):
        tokens = self.ask(request, "/tokenize")[1]["tokens"]
        return self.ask({"tokens": tokens}, "/detokenize")[1]["prompt"]

    @contextmanager
    def dawdling(self):
        """Replies go on for longer than any test waits."""

        def dawdle(_, __, logits):
            logits[..., 0] = -100
            time.sleep(0.02)

        prompts = self.server._services.prompts
        usual, prompts.context = prompts.context, 10**6
        try:
            with self.hooked(dawdle):
                yield
        finally:
            prompts.context = usual


def answer_on(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


@contextmanager
def serving(folder, send_buffer=None, **changes):
    with listen("127.0.0.1", 0) as listener:
        if send_buffer is not None:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        served = Served(folder, listener, replace(SETTINGS, **changes))
        served.thread.start()
        try:
            yield served
        finally:
            served.client.close()
            served.server.stop()
            served.server.stop()
            served.thread.join(PATIENCE)
