"""What `--fit` was given. The command line reads this without importing PyTorch."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from saliq.core.errors import SettingsError
from saliq.core.files import parse_bytes

EngineName = Literal["vllm", "transformers", "llama.cpp", "mlx", "saliq"]
USUAL_CONTEXT = 8192
_MOST_CONTEXT = 1 << 24
# CUDA's compute capability, times 10, by patterns for NVIDIA's names. The first match counts.
_CAPABILITIES = {
    r"RTX(PRO\d+\w*|50[5-9]0\w*)|GB10": 120,
    r"G?B[123]00": 100,
    r"G?H[1248]0+\w*": 90,
    r"RTX40[5-9]0\w*|RTX\d+ADA|L4|L40S?|L20": 89,
    r"RTX30[5-9]0\w*|(RTX)?A[2-6][05]00|A10G?|A40|A16|A2": 86,
    r"A[18]00\w*|A30": 80,
    r"T4|RTX20[6-8]0\w*|GTX16\d0\w*": 75,
    r"V100\w*": 70,
    r"P4|P40|P100|GTX10\d0\w*": 61,
}


def _capability(gpu: str) -> int:
    name = re.sub(r"NVIDIA|GEFORCE|TESLA|[\W_]", "", gpu.upper())
    if found := re.fullmatch(r"SM(\d\d\d?)A?", name):
        return int(found[1])
    name = f"RTX{name}" if name[:1].isdigit() else name
    for pattern, capability in _CAPABILITIES.items():
        if re.fullmatch(pattern, name):
            return capability
    raise SettingsError(
        f"--gpu takes an NVIDIA name such as 'RTX 4090' or A100, or one such as sm_89, not {gpu!r}."
    )


@dataclass(frozen=True)
class Fit:
    memory: int | None = None  # bytes. Without them, all choices are only listed.
    context: int | None = None
    engine: EngineName = "vllm"
    capability: int | None = None

    @classmethod
    def parse(
        cls, memory: str | int | None, context: int | None, engine: str | None, gpu: str | None
    ) -> "Fit":
        if context is not None and not (type(context) is int and 1 <= context <= _MOST_CONTEXT):
            raise SettingsError(f"--context must be from 1 to {_MOST_CONTEXT:,}, not {context!r}.")
        names: tuple[EngineName, ...] = get_args(EngineName)
        chosen = next((name for name in names if name == str(engine or "vllm").lower()), None)
        if chosen is None:
            raise SettingsError(f"--engine must be one of {', '.join(names)}, not {engine!r}.")
        if gpu is not None and chosen == "mlx":
            raise SettingsError("--engine mlx is for a Mac's own memory. Leave --gpu out.")
        return cls(
            None if memory is None else parse_bytes(memory, "--fit"),
            context,
            chosen,
            None if gpu is None else _capability(str(gpu)),
        )
