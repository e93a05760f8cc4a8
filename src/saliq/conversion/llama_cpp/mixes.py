"""The type that `llama-quantize` gives each tensor under a mix's name (`src/llama-quant.cpp`).

Its wider types for 70B models and for those with exactly 8 experts are left out.
"""

from saliq.conversion.llama_cpp.names import EMBEDDINGS, HEAD
from saliq.schemes.ggml import SUPER_BLOCK

# For rows that do not fill blocks of 256.
_NARROW = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}


def _wider(mix: str, role: str, block: int, blocks: int, sharing: int) -> str | None:
    eighth, is_value = blocks // 8, role in ("attn_v", "attn_qkv")
    is_down, is_output = role.startswith("ffn_down"), role == "attn_output"
    if mix in ("q4_k_m", "q5_k_m") and (is_value or is_down):
        is_wide = block < eighth or block >= 7 * blocks // 8 or (block - eighth) % 3 == 2
        return "Q6_K" if is_wide else None
    if mix == "q3_k_m" and (is_value or is_down or is_output):
        is_early = (is_value and block < 2) or (is_down and block < blocks // 16)
        return "Q5_K" if is_early else "Q4_K"
    if mix == "q2_k" and (is_value or is_down or is_output):
        return "Q4_K" if is_value and sharing >= 4 else "Q3_K"
    return "Q5_K" if mix == "iq4_xs" and is_value and sharing >= 4 else None


def usual_type(mix: str, name: str, inputs: int, blocks: int, sharing: int) -> str:
    """Of the tensor `name`, in a model where so many heads are `sharing` each of the keys'."""
    kind = "Q6_K" if name == HEAD else mix.upper().removesuffix("_M")
    if name not in (HEAD, EMBEDDINGS):
        _, block, role, _ = name.split(".")
        kind = _wider(mix, role, int(block), blocks, sharing) or kind
    return _NARROW[kind] if inputs % SUPER_BLOCK else kind
