"""The real Ollama builds the prompts that the model's own template does."""

import datetime
import json
import socket
import subprocess
import time
import urllib.request

import pytest
import transformers
from consumers.engines import INSTALLED
from loopback import serving
from runtime.checkpoints import save_packed
from tiny import CHAT_TEMPLATE, END, tiny_tokenizer

import saliq

pytestmark = pytest.mark.consumers

PROGRAM = INSTALLED / "ollama/bin/ollama"
TURNS = [("user", 'Say "{{ hi }}"'), ("assistant", "Grüß\ndich"), ("user", "Again")]
SYSTEM = [("system", "Be brief.")]
CONVERSATIONS = [TURNS[:1], TURNS, SYSTEM + TURNS[:1], SYSTEM + TURNS + TURNS[1:]]
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "awkward": r'{{ "\"\"\"\n{{ \\ \t\u200b " }}' + CHAT_TEMPLATE,
    "dated": "{{ bos_token }}It is {{ strftime_now('%Y-%m-%d') }}. " + CHAT_TEMPLATE,
    "thinking": CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}",
    "system-last": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} / {% endif %}"
        "{{ m.content }}[/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}


class Ollama:
    def __init__(self, port, variables):
        self._address, self._variables = f"http://127.0.0.1:{port}", variables

    def ask(self, path, content=None):
        body = content and json.dumps(content).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self._address + path, body, timeout=300) as reply:
            return json.load(reply)

    def create(self, name, modelfile):
        command = [PROGRAM, "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, name, turns, **more):
        options = {"num_ctx": 512, "num_thread": 1, "temperature": 0, "num_predict": 24}
        content = {"model": name, "messages": messages(turns), "stream": False, "options": options}
        return self.ask("/api/chat", content | more)

    def prompt(self, name, turns, **more):
        reply = self.chat(name, turns, _debug_render_only=True, **more)
        return reply["_debug_info"]["rendered_template"]


def messages(turns):
    return [{"role": role, "content": content} for role, content in turns]


def own_prompt(tokenizer, turns, **options):
    return tokenizer.apply_chat_template(
        messages(turns), tokenize=False, add_generation_prompt=True, **options
    )


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Its cloud is off, and whatever it would still fetch goes to a proxy that refuses."""
    assert PROGRAM.exists(), f"{PROGRAM} is missing. tests/consumers/run installs it."
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving({}) as nowhere, (home / "log").open("w") as log:
        variables = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        variables |= {"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere}
        variables |= {"OLLAMA_MAX_LOADED_MODELS": "1", "CUDA_VISIBLE_DEVICES": ""}
        server = subprocess.Popen([PROGRAM, "serve"], env=variables, stdout=log, stderr=log)
        try:
            while "Listening on" not in (home / "log").read_text():
                assert server.poll() is None, (home / "log").read_text()
                time.sleep(0.1)
            yield Ollama(port, variables)
        finally:
            server.terminate()
            server.wait()


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_are_the_templates_own(ollama, tmp_path, name):
    save_packed(source := tmp_path / "a")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = TEMPLATES[name], END
    tokenizer.add_bos_token = name == "dated"
    tokenizer.save_pretrained(source)
    saliq.convert(source, tmp_path / "an otter.gguf")
    ollama.create(name, tmp_path / "an otter.Modelfile")
    greeted = [] if name == "system-last" else [TURNS[1:], SYSTEM + TURNS[1:]]
    for turns in CONVERSATIONS + greeted:
        today = datetime.date.today()
        found, expected = ollama.prompt(name, turns), own_prompt(tokenizer, turns)
        # Ollama adds the first token itself.
        assert found == expected.removeprefix(END) or today != datetime.date.today()
    if name == "thinking":
        expected = own_prompt(tokenizer, TURNS, enable_thinking=False)
        assert ollama.prompt(name, TURNS, think=False) == expected


def test_a_real_model_keeps_its_template_only_with_the_modelfile(ollama, tmp_path, real_result):
    saliq.convert(real_result, out := tmp_path / "out", "gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_result)
    ollama.create("ours", out / "Modelfile")
    for turns in CONVERSATIONS:
        assert ollama.prompt("ours", turns) == own_prompt(tokenizer, turns)
    question = [("user", "What is the capital of France?")]
    reply = ollama.chat("ours", question)
    assert "Paris" in reply["message"]["content"]
    assert reply["prompt_eval_count"] == len(tokenizer.encode(own_prompt(tokenizer, question)))

    (out / "Bare").write_text((out / "Modelfile").read_text().splitlines()[0])
    ollama.create("bare", out / "Bare")
    assert ollama.prompt("bare", question) != own_prompt(tokenizer, question)
