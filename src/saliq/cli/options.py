"""Options that several commands share."""

from typing import Annotated

import typer

from saliq.formats.names import FormatName, Target
from saliq.recipe import fit, scheme_choice, settings

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
MaxMemory = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SIZE",
        help="For the device that computes, such as 6GiB, or gpu=6GiB,cpu=8GiB for both.",
        show_default="what is free",
    ),
]
StreamSource = Annotated[
    bool,
    typer.Option(
        "--stream-source", help="Fetch a Hub model's shards when they are needed, and drop them."
    ),
]
Revision = Annotated[
    str | None,
    typer.Option(help="A Hub model's branch, tag or commit.", show_default="main"),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run Python code from the model's folder.")
]

Format = Annotated[
    FormatName | None,
    typer.Option(help="What to write.", show_default="what vLLM and transformers both load"),
]
Engine = Annotated[
    Target | None,
    typer.Option(
        help="The one engine to suit. What it cannot load is refused.", show_default="both"
    ),
]
Symmetric = Annotated[
    bool | None,
    typer.Option(
        "--symmetric/--no-symmetric",
        help="Store no zero points.",
        show_default="only where an engine needs that",
    ),
]
Scheme = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[PATTERN=]NAME",
        help=f"A number format: {', '.join(scheme_choice.NAMES)}. With a pattern as in --skip, "
        "for those layers alone. Several without a pattern make several results.",
        show_default="integers",
    ),
]
FitMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Choose what has the least error in this memory, such as 24GiB."
    ),
]
Context = Annotated[
    int | None,
    typer.Option(help="For --fit: tokens in the KV cache.", show_default=str(fit.USUAL_CONTEXT)),
]
FitEngine = Annotated[
    fit.EngineName | None, typer.Option(help="For --fit: what will run it.", show_default="vllm")
]
Gpu = Annotated[
    str | None, typer.Option(help="For --fit: such as 'RTX 4090'.", show_default="any from Turing")
]
Bits = Annotated[int | None, typer.Option(help="Bits in a code: 2 to 6, or 8.", show_default="4")]
TargetBits = Annotated[
    float | None,
    typer.Option(help="Mean bits per packed weight. Each layer's are chosen by its sensitivity."),
]
HeadBits = Annotated[
    int | None,
    typer.Option(help="Quantize the output head too, to so many bits.", show_default="float"),
]
EmbeddingBits = Annotated[
    int | None,
    typer.Option(help="Quantize the embeddings too, for vLLM or MLX.", show_default="float"),
]
GroupSize = Annotated[
    int | None,
    typer.Option(
        help="Inputs that share a step; -1 is per channel.",
        show_default="the largest of 128, 64, 32 that fits",
    ),
]
Effort = Annotated[
    settings.EffortName,
    typer.Option(
        help="rtn: plain rounding. awq: the paper's method. fast: error feedback, in one pass. "
        "standard: also guided by gradients through the whole model. "
        "best: more of that, in several times as long. "
        "max: then tuned by gradient, for 2 and 3 bits; hours on a CPU."
    ),
]
Samples = Annotated[
    int | None,
    typer.Option(help="Rows of calibration tokens.", show_default="128, or 256 from best on"),
]
SeqLen = Annotated[int, typer.Option(help="Tokens in a row.")]
Skip = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Layers to leave in float, such as down_proj or 'layers.0.*'. May be repeated.",
    ),
]
TensorParallel = Annotated[
    int | None,
    typer.Option(help="Choose the group size, or pad the MLP, to serve on so many GPUs."),
]
Rotate = Annotated[
    bool,
    typer.Option(
        "--rotate",
        help="Rotate the residual stream first. This unties the head, and the original's "
        "adapters no longer fit.",
    ),
]
Adapter = Annotated[
    str | None, typer.Option(help="A LoRA adapter's folder or Hugging Face name, to merge first.")
]
