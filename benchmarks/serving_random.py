"""Serves packed random weights in a real model's shapes, made on the device."""

import signal
import sys
import tempfile

import torch
import transformers
from random_models import SHAPES
from tokenizers import Tokenizer, models, pre_tokenizers

from saliq.core.devices import resolve_device
from saliq.engine.generation import speed_up
from saliq.engine.prompt import Prompter
from saliq.layers.linear import PackedLinear
from saliq.schemes.weight import QuantizedWeight
from saliq.serving.listening import listen, url_of
from saliq.serving.server import Server, ServerSettings

BLOCKS_AND_VOCABULARY = {"small": (2, 1024), "8B": (32, 128256)}
GROUP = 128


def packed_like(linear, device):
    outputs, inputs = linear.out_features, linear.in_features
    groups = (outputs, inputs // GROUP)
    weight = QuantizedWeight(
        torch.randint(1, 16, (outputs, inputs), dtype=torch.uint8, device=device),
        (0.002 + 0.002 * torch.rand(groups, device=device)).half(),
        torch.full(groups, 8, dtype=torch.uint8, device=device),
    )
    layer = PackedLinear(inputs, outputs, None, torch.bfloat16)
    layer.hold(weight, device)
    return layer


def random_model(config, device, is_packed=True):
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, module in list(model.model.layers.named_modules()):
        if is_packed and isinstance(module, torch.nn.Linear):
            model.model.layers.set_submodule(name, packed_like(module, device))
    speed_up(model)
    return model.eval().requires_grad_(False)


def word_tokenizer(vocabulary):
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(vocabulary)}, "w3"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def random_config(shape):
    (family, sizes), (blocks, vocabulary) = SHAPES[shape], BLOCKS_AND_VOCABULARY[shape]
    return transformers.AutoConfig.for_model(
        family, **sizes, num_hidden_layers=blocks, vocab_size=vocabulary, eos_token_id=None
    )


def main(shape):
    config = random_config(shape)
    torch.manual_seed(0)
    model = random_model(config, resolve_device(None))
    with tempfile.TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        config.save_pretrained(folder)
        word_tokenizer(config.vocab_size).save_pretrained(folder)
        settings = ServerSettings((shape,), 2048, max_batch=16, max_queue=64, drain_seconds=0)
        server = Server(listener, model, Prompter(folder), settings)
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
        is_batching = server.engine.runner.is_batching
        print(
            f"Serving {shape} at {url_of(listener)} ({is_batching=})", file=sys.stderr, flush=True
        )
        server.run()


if __name__ == "__main__":
    main(sys.argv[1])
