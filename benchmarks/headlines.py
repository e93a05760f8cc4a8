"""The README's figures, which `python -m benchmarks.pages` writes."""

from benchmarks.result_files import SERVERS, read, table

PAGE = "docs/benchmarks.md"
HEADLINE_TRAFFIC = {
    "1 client": ("8b-h100", "one"),
    "16 clients, prompts of 1,024 tokens": ("8b-h100", "chat-16"),
    "64 such clients": ("8b-h100", "chat-64"),
    "256 such clients": ("8b-h100", "chat-256"),
    "a prompt of 30,000 tokens": ("8b-h100", "long-30k"),
    "a mixture (30B-A3B) to 16 clients": ("30b-a3b-h200", "chat-16"),
}


def first_command():
    times = table("efforts")
    usual, fast = (
        times.cell(run, "CPU seconds") / 60 for run in ("saliq", "saliq, `--effort fast`")
    )
    return (
        f"That `quantize` takes [about {usual:.0f} minutes]({PAGE}#error) on one core, or "
        f"{fast:.0f} with `--effort fast`."
    )


def _error():
    ours, others = table("efforts").cell("saliq", "WikiText-2"), table("error-135m")
    auto_round, autoawq = (others.cell(tool, "WikiText-2") for tool in ("auto-round", "AutoAWQ"))
    what = f"[Error]({PAGE}#error): KL on SmolLM2-135M-Instruct"
    return [what, f"{ours:.3f}", f"{auto_round:.3f} auto-round, {autoawq:.3f} AutoAWQ"]


def _block():
    ours, others = table("quantize-gpu-mixes"), table("quantize-gpu-blocks")
    if not ours.hardware.endswith(gpu := others.cell("AutoAWQ", "GPU")):
        raise ValueError("A headline compares tools on the same GPU.")
    return [
        f"[Quantizing]({PAGE}#time-on-a-gpu) an 8B block, {gpu}",
        f"{ours.cell('int4', 'Both')} s for 128 rows",
        f"{others.cell('AutoAWQ', '8B')} s for {others.cell('AutoAWQ', 'Rows')} rows, AutoAWQ",
    ]


def _serving():
    for label, (model, key) in HEADLINE_TRAFFIC.items():
        result = read(f"serving-{model}")
        ours, theirs = (result["traffic"][key][server]["tokens/s"] for server in SERVERS)
        ahead = " **(ahead)**" if theirs > ours else ""
        what = f"[Serving]({PAGE}#serving-beside-vllm), {result['gpu'].split()[-1]}: {label}"
        yield [what, f"{ours:,.0f} tokens/s", f"{theirs:,.0f} vLLM{ahead}"]


def _cpu():
    speeds = table("generate-cpu")
    ours, theirs = (speeds.cell(name, "Decode, 1 thread") for name in ("saliq", "llama.cpp"))
    what = f"[Decoding]({PAGE}#decoding-on-a-cpu) a 1.7B on one core"
    return [what, f"{ours} tokens/s", f"{theirs} llama.cpp"]


def rows():
    return [_error(), _block(), *_serving(), _cpu()]
