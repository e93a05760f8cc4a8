"""Checkpoints of random weights in the shapes of real models."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers.core_model_loading import revert_weight_conversion

# Embeddings are not quantized, so a small vocabulary only saves disk.
VOCABULARY = 8192
SHARD_BYTES = 2 << 30
END = "<|endoftext|>"


def _llama(hidden, intermediate, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    return "llama", sizes | {"num_attention_heads": heads, "num_key_value_heads": 8}


SHAPES = {
    "small": _llama(512, 1536, 8),
    "8B": _llama(4096, 14336, 32),
    "Llama-2-7B": ("llama", {"intermediate_size": 11008, "max_position_embeddings": 4096}),
    "Qwen2-7B": (
        "qwen2",
        {
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
        },
    ),
    "70B": _llama(8192, 28672, 64),
    "405B": _llama(16384, 53248, 128),
    "Falcon-40B": (
        "falcon",
        {
            "hidden_size": 8192,
            "num_attention_heads": 128,
            "num_kv_heads": 8,
            "new_decoder_architecture": True,
        },
    ),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 0}),
    "30B-A3B": (
        "qwen3_moe",
        {
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
    ),
}


def random_tensor(shape, random, dtype=torch.bfloat16):
    noise = torch.randn(shape, device=random.device, generator=random)
    if len(shape) == 1:
        return (0.5 * noise).exp().to(dtype).cpu()
    # Independent channels would spare a run the rounding in turns that real layers get.
    for axis in (-2, -1):
        noise += noise.roll(1, axis)
    return noise.mul_(0.01).to(dtype).cpu()


def _shards(tensors):
    shard = {}
    for key, tensor in tensors.items():
        if shard and 2 * sum(s.numel() for s in (*shard.values(), tensor.shape)) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[key] = tensor.shape
    yield shard


def write_tokenizer(folder):
    corpus = sorted((resources.files("saliq.calibration") / "corpus").iterdir(), key=str)
    trained = ByteLevelBPETokenizer()
    trained.train(list(map(str, corpus)), VOCABULARY, show_progress=False, special_tokens=[END])
    trained.save(file := str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token=END).save_pretrained(folder)


def write_model(folder, shape, blocks, device, vocabulary=VOCABULARY, dtype=torch.bfloat16):
    family, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_hidden_layers=blocks, vocab_size=vocabulary, dtype=dtype
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    write_tokenizer(folder)
    shards = list(_shards(revert_weight_conversion(model, model.state_dict())))

    def write(number):
        random = torch.Generator(device).manual_seed(number)
        tensors = {key: random_tensor(size, random, dtype) for key, size in shards[number].items()}
        save_file(tensors, folder / f"model-{number}.safetensors", metadata={"format": "pt"})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(len(shards))))
    weight_map = {k: f"model-{n}.safetensors" for n, shard in enumerate(shards) for k in shard}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def random_rows(count):
    return torch.randint(VOCABULARY, (count, 512), generator=torch.manual_seed(0)).tolist()
