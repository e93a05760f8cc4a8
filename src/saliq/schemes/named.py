"""The schemes that `--scheme` names: a number format for the weights, and one for the inputs."""

from dataclasses import replace

from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme
from saliq.schemes.floats import FP8_BLOCK, Fp8, Fp8Block, Mxfp4, Nvfp4
from saliq.schemes.ggml import GgmlScheme
from saliq.schemes.inputs import Fp8Inputs, Int8Inputs, Mxfp4Inputs, Nvfp4Inputs
from saliq.schemes.integer import Int4ForFp8, Int8

# In the order of `SchemeName`, which the command line reads.
SCHEMES: dict[str, Scheme] = {
    "fp8": Fp8(inputs=Fp8Inputs()),
    "fp8-block": Fp8Block(inputs=Fp8Inputs(FP8_BLOCK)),
    "nvfp4": Nvfp4(inputs=Nvfp4Inputs()),
    "nvfp4a16": Nvfp4(),
    "mxfp4": Mxfp4(),
    "mxfp4a4": Mxfp4(inputs=Mxfp4Inputs()),
    "w8a8": Int8(inputs=Int8Inputs()),
    "w4afp8": Int4ForFp8(inputs=Fp8Inputs()),
}


def name_of(scheme: Scheme) -> str:
    """Plain integers go by their width, and so do others' files that no `--scheme` writes."""
    if isinstance(scheme, GgmlScheme):
        return scheme.name
    stored = replace(scheme, steps_fit_bfloat16=False)
    if name := next((name for name, own in SCHEMES.items() if own == stored), None):
        return name
    kind = "fp" if scheme.elements else "affine" if isinstance(scheme, Affine) else "int"
    return f"{kind}{scheme.bits}" + (f"a{scheme.inputs.bits}" if scheme.inputs else "")
