"""llm-awq's v2: AutoAWQ's `gemv_fast` under other names, in one file and with no entry."""

from collections.abc import Collection

import torch

from saliq.formats.awq_gemv import AwqGemvFast, GemvFast
from saliq.formats.format import Format
from saliq.schemes.base import Scheme

_TINYCHAT_GROUP_SIZE = 128


class LlmAwqLayout(GemvFast):
    format = "llm-awq"
    zeros_part = "scaled_zeros"
    step_dtypes = (torch.float16, torch.bfloat16)


class LlmAwq(AwqGemvFast):
    name, version, layout = "llm-awq", "llm-awq", LlmAwqLayout()
    suffix = ".pt"
    has_entry = False
    partial_block_note = (
        "llm-awq itself loads only blocks in which every layer is a packed nn.Linear. "
        "saliq runs this one."
    )

    def scheme_notes(self, schemes: Collection[Scheme]) -> list[str]:
        return [
            f"llm-awq's own kernels need the group size {_TINYCHAT_GROUP_SIZE}, and this is "
            f"{size}. saliq runs it."
            for size in {scheme.group_size for scheme in schemes} - {_TINYCHAT_GROUP_SIZE}
        ]

    def file_name(self, scheme: Scheme, mix: str | None = None) -> str:
        return f"model-w{scheme.bits}-g{scheme.group_size}-awq-v2.pt"

    def covers(self, other: Format) -> bool:
        return True  # transformers has one name for all of llm-awq's generations.
