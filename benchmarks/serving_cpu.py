"""saliq's server beside llama.cpp's on a CPU, in turns.

python benchmarks/serving_cpu.py MODEL FILE.gguf --llama-server PATH

Build llama.cpp for this processor: a portable build is several times slower. Prompts are random
token ids, so nothing is reused or guessed, but for the prompt that is sent twice.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from serving_client import Client, saliq_serve, started

CLIENTS = (1, 8)
PROMPT, REPLY, LONG_PROMPT = 128, 128, 2000
PATIENCE_SECONDS = 120


@contextmanager
def llama_server(program, file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"-m": file, "--port": port, "-np": max(CLIENTS), "-c": 4096, "-t": os.cpu_count()}
    words = [str(word) for pair in options.items() for word in pair]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, *words, "--kv-unified"], **quiet) as server:
        try:
            client = Client(port, server.pid)
            for _ in range(PATIENCE_SECONDS):
                time.sleep(1)
                try:
                    if client.ask(None, "/health")[0] == 200:
                        break
                except ConnectionError:
                    continue
            yield client
        finally:
            server.terminate()


def tokens(count):
    return random.choices(range(100, 30000), k=count)


def seconds_for(client, prompts, reply):
    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True}
        status, text = client.ask(body, "/v1/completions", {"Content-Type": "application/json"})
        if status != 200 or json.loads(text)["usage"]["completion_tokens"] != reply:
            raise RuntimeError(text[-500:])

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(complete, prompts))
    return time.perf_counter() - start


def compare(servers, rounds):
    found = {name: {} for name in servers}
    for count in CLIENTS:
        times = {name: [] for name in servers}
        for reply in (4, *[REPLY] * rounds):  # The first warms up.
            prompts = [tokens(PROMPT) for _ in range(count)]
            for name, client in servers.items():
                times[name].append(seconds_for(client, prompts, reply))
        for name, (_, *own) in times.items():
            found[name][f"{count} clients"] = round(count * REPLY / statistics.median(own), 1)
    prompt = tokens(LONG_PROMPT)
    for name, client in servers.items():
        for turn in "first", "again":
            found[name][turn] = round(seconds_for(client, [prompt], 1), 2)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with (
        started(saliq_serve(options.model, "--draft", "none")) as ours,
        llama_server(options.llama_server, options.gguf) as theirs,
    ):
        print(json.dumps(compare({"saliq": ours, "llama-server": theirs}, options.rounds)))


if __name__ == "__main__":
    main()
