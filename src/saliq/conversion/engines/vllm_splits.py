"""The numbers of GPUs over which vLLM can split a checkpoint."""

import math

from saliq.conversion.contents import Contents
from saliq.formats.bitstream import whole_words
from saliq.formats.vllm_names import experts_of, leaf

SPLIT_BY_INPUT = (
    *("o_proj", "out_proj", "dense", "c_proj", "wo"),
    *("down_proj", "dense_4h_to_h", "fc2", "fc_out", "w2"),
)
_MOST_GPUS = 8
_USUAL_DEGREES = (1, 2, 4, 8)
_SMALLEST_GROUP = 32


def _shares_heads(packed: Contents, degree: int) -> bool:
    config = packed.location.config
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    queries = text.get("num_attention_heads", text.get("n_head"))
    keys = text.get("num_key_value_heads")
    if isinstance(queries, int) and queries % degree:
        return False
    # Keys and values are copied when there are too few heads to split.
    return not (isinstance(keys, int) and keys > 0 and keys % degree and degree % keys)


def _shares_layer(packed: Contents, layer: str, degree: int) -> bool:
    (outputs, inputs), scheme = packed.layers[layer], packed.schemes[layer]
    group = max(scheme.group_size, 1)
    if experts_of(layer) and packed.format.vllm.splits_expert_groups:
        group = _SMALLEST_GROUP  # Their fallback kernel splits groups.
    if leaf(layer) in SPLIT_BY_INPUT:
        return inputs % (degree * group) == 0
    if experts_of(layer) or leaf(layer) in ("k_proj", "v_proj"):
        return True
    return outputs % (degree * math.lcm(8, whole_words(scheme.bits))) == 0


def degrees_note(packed: Contents, head: str | None) -> str | None:
    """`None` if all the usual numbers work. The `head` is padded to fit any."""
    layers = {(leaf(n), bool(experts_of(n)), size): n for n, size in packed.layers.items()}
    kinds = [layer for layer in layers.values() if layer != head]
    degrees = [1] + [
        degree
        for degree in range(2, _MOST_GPUS + 1)
        if _shares_heads(packed, degree) and all(_shares_layer(packed, n, degree) for n in kinds)
    ]
    if set(_USUAL_DEGREES) <= set(degrees):
        return None
    return f"Valid tensor-parallel degrees: {', '.join(map(str, degrees))}."
