"""Tiny random models. Their norms are uneven and their biases non-zero, so wrong folds show."""

import contextlib

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("llama", "qwen2", "gpt2")
_SIZES = {"hidden_size": 64, "intermediate_size": 128}
END = "<|endoftext|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
RECURRENT = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    **{"num_hidden_layers": 3, "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 16},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 24},
}


def tiny_tokenizer():
    """One token for each byte."""
    alphabet = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=CHAT_TEMPLATE
    )


@contextlib.contextmanager
def sized(**sizes):
    """Models that are made within have these sizes, unless they are given their own."""
    usual = dict(_SIZES)
    _SIZES.update(sizes)
    try:
        yield
    finally:
        _SIZES.update(usual)


def tiny_model(family="llama", *, dtype=torch.float32, auto=None, **overrides):
    sizes = {
        "vocab_size": 264,
        "hidden_size": _SIZES["hidden_size"],
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.08,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    if family != "gpt2":
        sizes |= {"intermediate_size": _SIZES["intermediate_size"], "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    torch.manual_seed(0)
    model = (auto or transformers.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.05)
            elif parameter.ndim == 1:
                parameter.log_normal_(-0.3, 0.6)
    return model.to(dtype).eval()


def remembering(model):
    """Random recurrent layers forget within a few tokens, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-6, -1, len(parameter)))
    return model


def save_tiny(folder, family="llama", *, model=None, shard_size="1GB", **overrides):
    model = tiny_model(family, **overrides) if model is None else model
    model.save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
