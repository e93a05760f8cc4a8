"""GGUF: layers in llama.cpp's block types, and plain integers put into five of them.

Those are filled with our own codes, since quantizing again would move the weights. Codes of 2 and 3
bits go into Q4_0, and those of 6 into Q8_0, which hold any such code less its zero point exactly.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from saliq.formats import gguf_blocks
from saliq.formats.format import Dialect, Format, Rounding
from saliq.formats.gguf_blocks import BlockWeight
from saliq.formats.layout import Layout, Shapes, Slot, Tensors
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import SMALL_BLOCK, TYPES, GgmlScheme
from saliq.schemes.weight import QuantizedWeight

BLOCKS_PART = "ggml_blocks"


def type_name(scheme: Scheme) -> str:
    if isinstance(scheme, GgmlScheme):
        return scheme.name
    if scheme.bits in (4, 5):
        return f"Q{scheme.bits}_{int(not scheme.symmetric)}"
    return "Q4_0" if scheme.bits < 4 else "Q8_0"


def encode(weight: QuantizedWeight, scheme: Scheme) -> Tensor:
    """Bytes `[out, bytes in a row]`."""
    if isinstance(scheme, GgmlScheme):
        return gguf_blocks.encode(weight, scheme)
    kind, codes = TYPES[type_name(scheme)], weight.codes
    if scheme.bits < kind.bits:
        by_group = codes.unflatten(1, (-1, weight.group_width))
        codes = (by_group + kind.middle_code - weight.zeros[..., None]).flatten(1)
    copies = weight.group_width // SMALL_BLOCK
    steps, zeros = (t.repeat_interleave(copies, 1) for t in (weight.steps.half(), weight.zeros))
    return gguf_blocks.encode(kind.holding(codes, steps, zeros), kind)


class Blocks(Layout):
    """A layer's rows as a GGUF file has them. It gives back codes, for a run to go on from."""

    format = "gguf"
    codes_part = steps_part = BLOCKS_PART

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        assert isinstance(scheme, GgmlScheme)
        return {BLOCKS_PART: Slot((outputs, scheme.row_bytes(inputs)), torch.uint8)}

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        raise NotImplementedError("Only a GGUF file's header tells a layer's type.")

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        assert isinstance(scheme, GgmlScheme)
        if inputs % scheme.block:
            return f"its {inputs} inputs are not a multiple of {scheme.block}"
        return None

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {BLOCKS_PART: encode(weight, scheme)}

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        assert isinstance(scheme, GgmlScheme)
        return gguf_blocks.decode(tensors[BLOCKS_PART], scheme)

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """No other format can take it, so it is only checked."""
        assert isinstance(scheme, GgmlScheme)
        rows = tensors[BLOCKS_PART]
        if not gguf_blocks.is_finite(rows, scheme):
            raise ValueError("its steps hold NaN or infinite values")
        return rows[..., :0], rows[..., :0]


class WholeBlocks(Blocks):
    """Its weights stay blocks, which any type in anyone's file can."""

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {BLOCKS_PART: weight.codes}

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        assert isinstance(scheme, GgmlScheme)
        self.decode_grid(tensors, scheme)
        return BlockWeight.of(tensors[BLOCKS_PART], scheme)


WHOLE_BLOCKS = WholeBlocks()


class Gguf(Format):
    name, layout = "gguf", Blocks()
    suffix = ".gguf"
    has_group_sizes = packs_embeddings = True
    sets_experts_apart = True
    runner = "llama.cpp", "llama-cli --model"
    dialect = Dialect(
        "GGUF",
        {
            "transformers": "It takes GGUF only through `gguf_file=`, which is not checked here.",
            "vllm": "It takes GGUF only with a plugin, which is not checked here.",
        },
        refused_by=("transformers", "vllm"),
    )

    def holds(self, scheme: Scheme) -> bool:
        return scheme.is_plain or isinstance(scheme, GgmlScheme)

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        if isinstance(scheme, GgmlScheme):
            return self.layout.obstacle(outputs, inputs, scheme)
        if (width := scheme.group_width(inputs)) % SMALL_BLOCK:
            return f"its groups of {width} inputs do not fill blocks of {SMALL_BLOCK}"
        if scheme.bits == 8 and not scheme.symmetric:
            return "no block type has 8 bits and zero points"
        return None

    def scheme_notes(self, schemes: Collection[Scheme]) -> list[str]:
        notes = []
        if any(scheme.is_plain and scheme.bits < 4 for scheme in schemes):
            notes.append(
                "GGUF's types of 2 and 3 bits cannot hold these steps. Such layers are written "
                "exactly as Q4_0, so they take 4.5 bits per weight. --scheme q2_k and q3_k_m are "
                "smaller."
            )
        if any(scheme.is_plain and scheme.bits == 6 for scheme in schemes):
            notes.append(
                "GGUF's type of 6 bits cannot hold these steps. Such layers are written exactly as "
                "Q8_0, so they take 8.5 bits per weight. --scheme q6_k is smaller."
            )
        return notes

    def stored_steps(self, steps: Tensor) -> Tensor:
        return steps.half()

    def has_offsets(self, scheme: Scheme) -> bool:
        return type_name(scheme) in ("Q4_1", "Q5_1")

    def losses(self, rounding: Rounding) -> list[str]:
        losses = super().losses(rounding)
        if rounding.offset_error:
            losses.append(
                "GGUF rounds each group's minimum to float16, which moves weights by up to "
                f"{rounding.offset_error:.2g} of a step. Codes are kept."
            )
        return losses

    def label(self, scheme: Scheme, mix: str | None) -> str:
        """What llama.cpp calls a file in which most weights have this `scheme`."""
        return mix.upper() if mix else type_name(scheme)

    def file_name(self, scheme: Scheme, mix: str | None = None) -> str:
        return f"model-{self.label(scheme, mix)}.gguf"
