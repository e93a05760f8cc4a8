"""VILA's tokenizer: its media tokens, and how a conversation is written and ends."""

from typing import Any

from saliq.checkpoint.vila import VilaLayout
from saliq.core.errors import ModelError, SettingsError
from saliq.hf.tokenizer import read_tokenizer
from saliq.vision.prompts import render

IMAGE_TOKEN, VIDEO_TOKEN = MEDIA_TOKENS = ("<image>", "<vila/video>")


def _template(system: str, opening: str, turn: str, reply: str) -> str:
    return (
        "{% set has_system = messages[0].role == 'system' %}"
        f"{{% set system = messages[0].content if has_system else {system!r} %}}{opening}"
        f"{{% for m in (messages[1:] if has_system else messages) %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    )


# VILA 1.5 ships no template. These are the formats that it was trained on, by a telling token.
_TEMPLATES = {
    "<|eot_id|>": _template(
        "You are a helpful language and vision assistant. You are able to understand the visual "
        "content that the user provides, and assist the user with a variety of tasks using "
        "natural language.",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{{ system }}<|eot_id|>",
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}",
    ),
    "<|im_start|>": _template(
        "Answer the questions.",
        "<|im_start|>system\n{{ system }}<|im_end|>",
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>",
        "<|im_start|>assistant{{ '\\n' }}",
    ),
}
_VICUNA = _template(
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions.",
    "{{ system + ' ' }}",
    "{{ m.role | upper }}: {{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}",
    "ASSISTANT:",
)


def vila_tokenizer(layout: VilaLayout, trust_remote_code: bool = False) -> Any:
    """The media tokens may lie past the model's vocabulary: they are never looked up in it."""
    tokenizer = read_tokenizer(layout.llm, trust_remote_code)
    if tokenizer is None:
        raise ModelError(f"{layout.llm} has no tokenizer. Copy the original model's into it.")
    tokenizer.add_tokens(list(MEDIA_TOKENS), special_tokens=True)
    if not tokenizer.chat_template:
        known = tokenizer.get_added_vocab()
        telling = (template for token, template in _TEMPLATES.items() if token in known)
        tokenizer.chat_template = next(telling, _VICUNA)
    return tokenizer


def end_of_turn(tokenizer: Any) -> list[int]:
    """The added token, if any, with which the template closes a reply."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": IMAGE_TOKEN}]
    try:
        text = render(tokenizer, turns, {"add_generation_prompt": False})
    except SettingsError:
        return []
    after = tokenizer.encode(text.rpartition(IMAGE_TOKEN)[2], add_special_tokens=False)
    return [token for token in after[:1] if token in tokenizer.added_tokens_decoder]
