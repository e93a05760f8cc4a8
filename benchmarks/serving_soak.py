"""The server's memory through good, bad and abandoned requests, from eight clients at once.

python benchmarks/serving_soak.py [MODEL]

Its KV cache is too small for them. The default model is the tests' tiny vision-language model.
Another must take images too.
"""

import argparse
import base64
import io
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from PIL import Image
from serving_client import CHAT, saliq_serve, started

ROUNDS = 5


def request(chance, **options):
    content = [{"type": "text", "text": "word " * chance.randint(1, 60)}]
    if chance.random() < 0.25:
        file = io.BytesIO()
        Image.effect_noise((chance.randint(20, 400), chance.randint(20, 400)), 50).save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": url}})
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": chance.randint(1, 24), "temperature": 1} | options


def good(client, chance):
    options = {"stream": chance.random() < 0.5, "logprobs": chance.random() < 0.3}
    if options["stream"]:
        options["stream_options"] = {"include_usage": True}
    body = request(chance, **options, ignore_eos=True)
    if chance.random() < 0.03:  # It outlasts the room that was left for it.
        body["max_tokens"] = 150
    status, text = client.ask(body)
    is_whole = re.search(rf'"completion_tokens": ?{body["max_tokens"]}\b', text)
    return status == 200 and bool(is_whole) and '{"error"' not in text


def bad(client, chance):
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}
    body = chance.choice(
        [
            b'{"messages": [' + b" " * 100_000,
            request(chance, tools=[{}]),
            request(chance, max_tokens=10**9),
            request(chance, model="other"),
            request(chance, messages=[{"role": "user", "content": [broken]}]),
            request(chance, messages=[{"role": "user", "content": "a" * 1_000_000}]),
        ]
    )
    status, text = client.ask(body)
    return status in (400, 404) and '{"error"' in text


def abandoned(client, chance):
    """Halfway through the body, straight after it, or in the middle of the reply."""
    moment = chance.choice(["body", "sent", "reply"])
    if moment == "body":
        client.send(b" " * 100_000, CHAT, {"Content-Length": "200000"}).close()
        return True
    connection = client.send(request(chance, max_tokens=300, stream=moment == "reply"))
    has_begun = moment == "sent" or connection.getresponse().readline().startswith(b"data:")
    connection.close()
    return has_begun


def one(client, seed):
    chance = random.Random(seed)
    kind = chance.choice([good, good, bad, abandoned])
    return f"{kind.__name__} {'as expected' if kind(client, chance) else 'WRONG'}"


def wait_until_idle(client):
    while re.search(r"^saliq_\w+_replies [^0]", client.ask(None, "/metrics")[1], re.MULTILINE):
        time.sleep(0.1)


def soak(model, requests, cache):
    outcomes, size = Counter(), requests // ROUNDS
    command = saliq_serve(model, "--kv-cache-memory", cache)
    with started(command) as client, ThreadPoolExecutor(8) as pool:
        process = psutil.Process(client.pid)
        for start in range(0, requests, size):
            outcomes.update(pool.map(lambda seed: one(client, seed), range(start, start + size)))
            wait_until_idle(client)
            mebibytes, files = process.memory_info().rss / 2**20, process.num_fds()
            metrics = client.ask(None, "/metrics")[1]
            pages = re.findall(r"^saliq_(?:kv_cache_|preemptions_t).*", metrics, re.MULTILINE)
            print(
                f"{start + size} requests: {mebibytes:.1f} MiB, {files} files", *pages, flush=True
            )
        print(dict(outcomes), "It still answers:", good(client, random.Random(0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--cache", default="512KiB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            sys.path.append(str(Path(__file__).parents[1] / "tests"))
            from tiny_vlm import save_tiny_vlm

            save_tiny_vlm(Path(folder), "qwen2_5_vl")
        soak(options.model or folder, options.requests, options.cache)


if __name__ == "__main__":
    main()
