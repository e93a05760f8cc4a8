"""What formats and loaders are called. The command line reads this without importing PyTorch."""

from typing import Literal

FormatName = Literal[
    "awq",
    "awq-gemv",
    "awq-gemv-fast",
    "awq-marlin",
    "llm-awq",
    "compressed-tensors",
    "gptq",
    "gguf",
    "mlx",
    "dense",
]
Target = Literal["transformers", "vllm"]
ENGINE_NAMES = {"vllm": "vLLM", "transformers": "transformers"}


def default_format(is_plain_awq: bool) -> FormatName:
    return "awq" if is_plain_awq else "compressed-tensors"
