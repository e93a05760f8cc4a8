"""The README's figures, which `python -m benchmarks.pages` writes."""

from benchmarks.result_files import SERVERS, read, table

PAGE = "docs/benchmarks.md"
HEADLINE_TRAFFIC = {
    "1 client": ("8b", "one"),
    "16 clients, prompts of 1,024 tokens": ("8b", "chat-16"),
    "64 such clients": ("8b", "chat-64"),
    "256 such clients": ("8b", "chat-256"),
    "a prompt of 30,000 tokens": ("8b", "long-30k"),
    "32 clients that share a long prefix": ("8b", "agents"),
    "a mixture (30B-A3B) to 16 clients": ("30b-a3b", "chat-16"),
}


def first_command():
    times = table("quantize-cpu")
    minutes = times.cell("saliq", "CPU seconds") / 60
    link = f"[about {minutes:.0f} minutes]({PAGE}#time-on-a-cpu)"
    return f"That `quantize` takes {link} on one core (AMD {times.cell('saliq', 'AMD processor')})."


def _error():
    scores = table("error-135m")
    ours, auto_round, autoawq = (
        f"{scores.cell(label, 'WikiText-2'):.3f}" for label in ("saliq", "auto-round", "AutoAWQ")
    )
    what = f"[Error]({PAGE}#error): KL on SmolLM2-135M-Instruct"
    return [what, ours, f"{auto_round} auto-round, {autoawq} AutoAWQ"]


def _block():
    blocks = table("quantize-gpu-blocks")
    ours, theirs = (
        f"{blocks.cell(tool, '8B')} s for {blocks.cell(tool, 'Rows')} rows"
        for tool in ("saliq", "AutoAWQ")
    )
    gpu = blocks.cell("saliq", "GPU")
    if gpu != blocks.cell("AutoAWQ", "GPU"):
        raise ValueError("A headline compares tools on the same GPU.")
    return [f"[Quantizing]({PAGE}#time-on-a-gpu) an 8B block, {gpu}", ours, f"{theirs}, AutoAWQ"]


def _serving():
    for label, (model, key) in HEADLINE_TRAFFIC.items():
        result = read(f"serving-{model}-h200")
        ours, theirs = (result["traffic"][key][server]["tokens/s"] for server in SERVERS)
        ahead = " **(ahead)**" if theirs > ours else ""
        what = f"[Serving]({PAGE}#serving-beside-vllm), H200: {label}"
        yield [what, f"{ours:,.0f} tokens/s", f"{theirs:,.0f} vLLM{ahead}"]


def _cpu():
    speeds = table("generate-cpu")
    ours, theirs = (speeds.cell(name, "Decode, 1 thread") for name in ("saliq", "llama.cpp"))
    what = f"[Decoding]({PAGE}#decoding-on-a-cpu) a 1.7B on one core"
    return [what, f"{ours} tokens/s", f"{theirs} llama.cpp"]


def rows():
    return [_error(), _block(), *_serving(), _cpu()]
