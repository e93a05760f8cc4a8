"""What a code means: a file for each number format, which provides what `base.Scheme` asks for."""

from typing import Literal

# The command line reads this without importing PyTorch. `named.SCHEMES` says what each is.
SchemeName = Literal["fp8", "fp8-block", "nvfp4", "nvfp4a16", "mxfp4", "mxfp4a4", "w8a8", "w4afp8"]
# llama.cpp's names for sizes of GGUF file. `--scheme` takes them too.
MixName = Literal["q2_k", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m", "q6_k"]
PER_CHANNEL = -1
# What serving engines have kernels for, largest first.
STANDARD_GROUP_SIZES = (128, 64, 32)
# The bits in an integer code that are written, read and run.
WIDTHS = (2, 3, 4, 5, 6, 8)
GPTQ_WIDTHS = (2, 3, 4, 8)
