"""Runs in vLLM's environment: loads folders, and gives their log-probabilities."""

import os

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "TORCHDYNAMO_DISABLE": "1",  # Without it, `prompt_logprobs` stalls on a CPU.
}

import importlib

import torch
from jobs import in_a_fork, serve
from PIL import Image
from torch.nn.modules.module import register_module_forward_hook
from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

LIKELIEST = 300  # A tiny model's whole vocabulary.
SETTINGS = {
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 1024,
    "max_logprobs": LIKELIEST,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.02,
    "skip_mm_profiling": True,
    "enable_prefix_caching": False,
    "gdn_prefill_backend": "triton",  # FlashInfer is optional.
}
# Imported once, and not by every fork.
PRELOADED = (
    "vllm.v1.engine.core",
    "vllm.v1.executor.uniproc_executor",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.mixtral",
    "vllm.model_executor.layers.quantization.auto_awq",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
)


def as_table(positions, vocabulary):
    """`[positions, vocabulary]`, with NaN for the tokens that were not among the likeliest."""
    table = torch.full((len(positions), vocabulary), torch.nan)
    for row, entries in zip(table, positions, strict=True):
        row[list(entries)] = torch.tensor([entry.logprob for entry in entries.values()])
    return table


def observe(folder, ids, question=None, picture=None, **options):
    llm = LLM(folder, **SETTINGS | options)
    if options.get("runner") == "pooling":
        [pooled] = llm.embed({"prompt_token_ids": ids}, use_tqdm=False)
        return {"embedding": torch.tensor(pooled.outputs.embedding)}
    vocabulary = llm.model_config.get_vocab_size()
    scoring = SamplingParams(
        max_tokens=4, temperature=0, prompt_logprobs=min(LIKELIEST, vocabulary), detokenize=False
    )
    prompt = {"prompt_token_ids": ids}
    if picture:  # `ids` have one placeholder for it.
        prompt["multi_modal_data"] = {"image": Image.open(picture).convert("RGB")}
    methods = set()
    firsts = {}  # The model and its draft each have a processor of logits, which run in that order.

    def watch(module, _, logits):
        methods.add(type(getattr(module, "quant_method", None)).__name__)
        if type(module).__name__ == "LogitsProcessor":
            firsts.setdefault(module, logits.float().cpu())

    with register_module_forward_hook(watch):
        [scored] = llm.generate(prompt, scoring, use_tqdm=False)
    seen = {"logprobs": as_table(scored.prompt_logprobs[1:], vocabulary)}
    seen["methods"] = sorted(methods)
    seen["guesses"] = [logits[:1].log_softmax(-1) for logits in list(firsts.values())[1:]]
    if question:
        greedy = SamplingParams(max_tokens=16, temperature=0)
        [answer] = llm.chat([{"role": "user", "content": question}], greedy, use_tqdm=False)
        seen["reply"] = answer.outputs[0].text
    return seen


def prepare():
    registry._run_in_subprocess = lambda inspect: inspect()  # Each would import vLLM again.
    if current_platform.is_cpu():
        import plain_kernels

        plain_kernels.register()
        for module in ("vllm.v1.worker.cpu_worker", *PRELOADED):
            importlib.import_module(module)


if __name__ == "__main__":
    prepare()
    serve(observe, in_a_fork)
