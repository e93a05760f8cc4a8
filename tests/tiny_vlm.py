"""Tiny random vision-language models of transformers, saved with their processors' files."""

import json

import torch
import transformers
from tiny import RECURRENT, tiny_tokenizer

FAMILIES = ("llava", "qwen2_5_vl")
_TEXT = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}


def _template(image, video):
    return (
        "{% for message in messages %}[{{ message.role }}] {% for part in message.content %}"
        f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(part.type, part.text) }}}}"
        "{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
    )


def _widened(sizes, width):
    return sizes | {name: sizes[name] * width for name in ("hidden_size", "intermediate_size")}


def _llava(width):
    tower = _widened(_TOWER, width)
    tower |= {"image_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=_widened(_TEXT, width) | {"model_type": "llama"},
        vision_config=tower | {"model_type": "clip_vision_model"},
        image_token_index=257,
    )
    files = {
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 16},
            "crop_size": {"height": 16, "width": 16},
        },
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "chat_template.json": {"chat_template": _template("<image>", "")},
    }
    return config, ["<image>"], files


def _qwen2_5_vl(width):
    sections = [size * width for size in (2, 3, 3)]
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": sections}
    tower = _widened(_TOWER, width)
    tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64 * width, "window_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_widened(_TEXT, width) | {"rope_parameters": rope},
        vision_config=tower | {"fullatt_block_indexes": [1], "initializer_range": 0.2},
        image_token_id=257,
        video_token_id=258,
        vision_start_token_id=259,
        vision_end_token_id=260,
    )
    tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    files = {
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2_5_VLProcessor",
            "patch_size": 4,
            "min_pixels": 64,
            "max_pixels": 4096,
        },
        "chat_template.json": {
            "chat_template": _template(*(tokens[2] + pad + tokens[3] for pad in tokens[:2]))
        },
    }
    return config, tokens, files


def _qwen3_5(width):
    like, tokens, files = _qwen2_5_vl(width)
    rope = like.text_config.rope_parameters | {"partial_rotary_factor": 1.0}
    tower = _TOWER | {"depth": 1, "num_heads": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(
        text_config=_TEXT | RECURRENT | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": 64, "initializer_range": 0.2},
        **{name: value for name, value in vars(like).items() if name.endswith("_token_id")},
    )
    files["preprocessor_config.json"]["processor_class"] = "Qwen3VLProcessor"
    return config, tokens, files


def save_tiny_vlm(folder, family="llava", width=1, dtype=torch.float32):
    """As older models are shipped: the tokenizer has no chat template, but the processor does."""
    makers = {"llava": _llava, "qwen2_5_vl": _qwen2_5_vl, "qwen3_5": _qwen3_5}
    config, tokens, files = makers[family](width)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.ndim == 1:
            parameter.log_normal_(-0.3, 0.6)
    model.to(dtype).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
