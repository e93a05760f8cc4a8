"""One tool's KL in one scheme, calibrated on saliq's default rows. Prints a JSON line.

python benchmarks/scheme_error.py MODEL saliq mxfp4 --texts TEXT... --options '{"effort": "best"}'
python benchmarks/scheme_error.py MODEL modelopt:gptq nvfp4 --texts TEXT...
python benchmarks/scheme_error.py MODEL auto-round:best int3 --token-rows ROWS.json --texts TEXT...

Another tool must be installed, and its result is scored as that tool simulates it. saliq's is
scored from its files. `floor` has the original's weights, and only rounds the inputs. All run in
float32.
"""

import argparse
import copy
import json
import tempfile
from pathlib import Path

import torch
from default_rows import ROW_LENGTH, default_rows
from divergences import further_scores, kl
from transformers import AutoModelForCausalLM, AutoTokenizer

import saliq
from saliq.schemes import WIDTHS
from saliq.schemes.named import SCHEMES

INTEGERS = {f"int{bits}": bits for bits in WIDTHS}


def original(args, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)


def as_stored(args):
    """But for a CPU, where few multiply 16-bit floats at a usable speed."""
    return original(args, torch.float32 if args.device == "cpu" else "auto")


def rounds_inputs(args):
    return args.scheme in SCHEMES and bool(SCHEMES[args.scheme].inputs)


def group_size(model):
    """saliq's default, for these models."""
    return 64 if model.config.hidden_size % 128 else 128


def by_saliq(args, _tokenizer):
    scheme = {"format": "mlx"} if args.scheme == "mlx" else {"scheme": args.scheme}
    if args.scheme in INTEGERS:
        scheme = {} if "target_bits" in args.options else {"bits": INTEGERS[args.scheme]}
    with tempfile.TemporaryDirectory() as scratch:
        out, dense = Path(scratch, "out"), Path(scratch, "dense")
        saliq.quantize(args.model, out, device=args.device, **scheme | args.options)
        if rounds_inputs(args):
            return saliq.load(out, device=args.device, dtype=torch.float32)
        saliq.convert(out, dense, format="dense", dtype="float32")
        return AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32).to(args.device)


def floor(args, _tokenizer):
    model, inputs = original(args), SCHEMES[args.scheme].inputs
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given: inputs.rounded(given[0]))
    return model


def awq_mappings(model):
    """llm-compressor has none for Granite's experts. These are as it has them for Qwen's."""
    from llmcompressor.modifiers.transform.awq import AWQMapping

    if model.config.model_type != "granitemoe":
        return None
    readers = ["re:.*router$", "re:.*experts.*.gate_proj$", "re:.*experts.*.up_proj$"]
    return [
        AWQMapping("re:.*input_layernorm$", [f"re:.*{name}_proj$" for name in "qkv"]),
        AWQMapping("re:.*post_attention_layernorm$", readers),
        AWQMapping("re:.*up_proj$", ["re:.*down_proj$"]),
    ]


def by_llm_compressor(args, tokenizer, method="gptq"):
    """`method` is gptq, awq or awq+gptq."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    if args.device == "cpu":  # Its AWQ pins memory, which takes a GPU.
        torch.Tensor.pin_memory = lambda tensor: tensor
    model, rows = as_stored(args), default_rows(tokenizer)[: args.rows]
    names = {"mxfp4": "MXFP4A16", "fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK"}
    name = names.get(args.scheme, args.scheme.upper())
    scheme = {"targets": "Linear", "scheme": name}
    if args.scheme in INTEGERS:
        weights = {"num_bits": INTEGERS[args.scheme], "symmetric": False, "strategy": "group"}
        group = {"targets": ["Linear"], "weights": weights | {"group_size": group_size(model)}}
        scheme = {"config_groups": {"all": group}}
    rounding = GPTQModifier if "gptq" in method else QuantizationModifier
    awq = {"mappings": awq_mappings(model), "offload_device": model.device}
    scaling = [AWQModifier(**awq)] if "awq" in method else []
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows]),
        recipe=[*scaling, rounding(**scheme, ignore=["lm_head"])],
        max_seq_length=ROW_LENGTH,
        num_calibration_samples=len(rows),
        **args.options,
    )
    return model


def whole_rows(args, tokenizer):
    """For tools that take no short row."""
    rows = [row for row in default_rows(tokenizer) if len(row) == ROW_LENGTH]
    return torch.tensor(rows[: args.rows])


def by_auto_round(args, tokenizer, recipe="default"):
    """Its `best` recipe takes a million tokens, from `--token-rows`."""
    from auto_round import AutoRound

    model, scheme = as_stored(args), {"scheme": args.scheme.removesuffix("a16").upper()}
    if args.scheme in INTEGERS:
        scheme = {"scheme": f"W{INTEGERS[args.scheme]}A16", "group_size": group_size(model)}
    elif args.scheme == "fp8":
        scheme = {"scheme": "FP8_STATIC", "act_dynamic": True, "act_group_size": -1}
    elif not rounds_inputs(args):
        scheme |= {"act_bits": 16, "act_data_type": "float"}
    if recipe == "best":
        tokens = torch.tensor(json.loads(args.token_rows.read_text())).flatten()
        rows = tokens[: 512 * 2048].view(-1, 2048)[: args.rows]
        scheme |= {"iters": 1000, "enable_alg_ext": True}
    else:
        rows = whole_rows(args, tokenizer)
    model, _ = AutoRound(
        model,
        tokenizer,
        dataset=list(rows.split(1)),
        nsamples=len(rows),
        seqlen=rows.shape[1],
        device_map=args.device,
        low_cpu_mem_usage=False,
        **scheme | args.options,
    ).quantize()
    assert any(hasattr(module, "orig_layer") for module in model.modules()) == rounds_inputs(args)
    return model


def by_modelopt(args, tokenizer, method):
    import modelopt.torch.quantization as mtq

    presets = {"mxfp4": mtq.MXFP4_DEFAULT_CFG, "fp8": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG}
    config = presets.get(args.scheme, mtq.NVFP4_DEFAULT_CFG)
    if method == "local_hessian":
        config = mtq.NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG
    elif method != "default":
        config = config | {"algorithm": {"method": method} | args.options}
    config = copy.deepcopy(config)
    if not SCHEMES[args.scheme].inputs:
        config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})
    batches = whole_rows(args, tokenizer).to(args.device).split(16)

    def calibrate(model):
        for batch in batches:
            model(batch, use_cache=False, logits_to_keep=1)

    return mtq.quantize(original(args), config, calibrate)


TOOLS = {
    "saliq": by_saliq,
    "floor": floor,
    "llm-compressor": by_llm_compressor,
    "auto-round": by_auto_round,
    "modelopt": by_modelopt,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tool", help=f"{', '.join(TOOLS)}; other tools take :METHOD")
    parser.add_argument("scheme")
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--options", type=json.loads, default={}, help="for the tool")
    parser.add_argument("--rows", type=int, help="fewer, for another tool")
    parser.add_argument("--token-rows", type=Path, help="a JSON list of equally long lists")
    parser.add_argument("--further", action="store_true", help="score as `further_scores` does too")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    name, *method = args.tool.split(":")
    model = TOOLS[name](args, tokenizer, *method).to(args.device).float().eval()
    reference = original(args)
    scores = {text.stem: kl(reference, model, tokenizer, text) for text in args.texts}
    if args.further:
        scores |= further_scores(reference, model, tokenizer, args.texts[0])
    asked = {"model": Path(args.model).name, "tool": args.tool, "scheme": args.scheme}
    print(json.dumps(asked | args.options | scores))


if __name__ == "__main__":
    main()
