"""The configs that Falcon had before transformers knew it. Its tensors never changed."""

from typing import Any

_TYPE_7B, _TYPE_40B = "RefinedWebModel", "RefinedWeb"
_NATIVE_NAMES = {
    "n_embed": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
}
# Where the old classes' defaults differ from FalconConfig's.
_OLD_DEFAULTS = {"multi_query": False, "parallel_attn": False, "bos_token_id": 1, "eos_token_id": 2}


def is_legacy_falcon(stored: dict[str, Any]) -> bool:
    model_type = stored.get("model_type")
    # People have changed the type by hand and left the rest.
    return model_type in (_TYPE_7B, _TYPE_40B) or (model_type == "falcon" and "n_layer" in stored)


def _has_40b_blocks(stored: dict[str, Any]) -> bool:
    if "new_decoder_architecture" in stored:
        return bool(stored["new_decoder_architecture"])
    return stored.get("n_head_kv") is not None or (
        stored["model_type"] == _TYPE_40B and not stored.get("multi_query")
    )


def _native_class(name: Any) -> Any:
    return "Falcon" + name[2:] if isinstance(name, str) and name.startswith("RW") else name


def native_falcon(stored: dict[str, Any]) -> dict[str, Any]:
    """The same model as a `FalconConfig` describes it, with no code of its own."""
    kept = {key: value for key, value in stored.items() if key not in ("auto_map", *_NATIVE_NAMES)}
    renamed = {
        new: stored[old] for old, new in _NATIVE_NAMES.items() if stored.get(old) is not None
    }
    is_40b = _has_40b_blocks(stored)
    native = _OLD_DEFAULTS | kept | renamed
    native |= {"model_type": "falcon", "new_decoder_architecture": is_40b}
    if is_40b:
        native["parallel_attn"] = True  # Those blocks were parallel whatever the config said.
    if isinstance(classes := stored.get("architectures"), list):
        native["architectures"] = [_native_class(name) for name in classes]
    return native
