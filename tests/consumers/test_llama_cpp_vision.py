"""llama.cpp's server sees a picture through our `mmproj` file as we do."""

import base64
import contextlib
import io
import json
import socket
import subprocess
import urllib.request

import pytest
import tenacity
import torch
from consumers.engines import INSTALLED
from gguf_models import SIDE, quantize_mix, save_viewer
from PIL import Image

from saliq.runtime.loading import SavedModel

pytestmark = pytest.mark.consumers

_PICTURE, _FAKE = "<image>" * 16, "<fake_token_around_image>"
# What the server puts in a picture's place, and how often it then shows the picture.
AS_TOKENS = {
    "gemma3": (f"<start_of_image>{_PICTURE}<end_of_image>", 1),
    "idefics3": (f"{_FAKE}<row_1_col_1>{_PICTURE}\n\n{_FAKE}<global-img>{_PICTURE}{_FAKE}", 2),
}


@contextlib.contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, content=None):
        body = content and json.dumps(content).encode()
        with opener.open(f"http://127.0.0.1:{port}{path}", body) as reply:
            return json.load(reply)

    files = ("-m", file, "--mmproj", file.with_name("mmproj.gguf"))
    options = ("--host", "127.0.0.1", "--port", port, "-c", 256, "-t", 1, "--offline")
    command = [INSTALLED / "llama.cpp/bin/llama-server", *map(str, (*files, *options))]
    with subprocess.Popen(command) as process:
        try:
            has_ended = tenacity.stop_after_delay(120) | (lambda _: process.poll() is not None)
            tenacity.Retrying(stop=has_ended, wait=tenacity.wait_fixed(0.2))(ask, "/health")
            yield ask
        finally:
            process.kill()


@pytest.mark.parametrize("family", AS_TOKENS)
def test_predictions_after_a_picture(tmp_path, family):
    _, file = quantize_mix(save_viewer(tmp_path / "float", family), tmp_path / "out", "q6_k")
    pixels = torch.randint(256, (SIDE, SIDE, 3), generator=torch.manual_seed(0), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(picture := io.BytesIO(), "png")
    with llama_server(file) as ask:
        prompt = {
            "prompt_string": f"See {ask('/props')['media_marker']} it",
            "multimodal_data": [base64.b64encode(picture.getvalue()).decode()],
        }
        # The server fails if it draws a byte that is no text. It scores tokens before the grammar.
        one_letter = {"n_predict": 1, "grammar": 'root ::= "a"'}
        answer = ask("/completion", {"prompt": prompt, "n_probs": 20, **one_letter})
    theirs = {t["id"]: t["logprob"] for t in answer["completion_probabilities"][0]["top_logprobs"]}

    saved, (shown, count) = SavedModel(tmp_path / "out"), AS_TOKENS[family]
    model = saved.load(torch.float32, torch.device("cpu"))
    ids = saved.tokenizer()(f"See {shown} it", return_tensors="pt")["input_ids"]
    assert ids.shape[1] == answer["tokens_evaluated"]

    def ours(pixels):
        values = (pixels.permute(2, 0, 1) / 127.5 - 1).expand(count, -1, -1, -1)
        inputs = {"pixel_values": values[None]}
        if family == "gemma3":
            inputs = {"pixel_values": values, "token_type_ids": (ids == 257).long()}
        return model(ids, **inputs).logits[0, -1].log_softmax(-1)[list(theirs)]

    expected = torch.tensor(list(theirs.values()))
    assert (ours(pixels) - expected).abs().max() < 0.03
    assert (ours(255 - pixels) - expected).abs().max() > 0.1
