"""One tool's KL in one scheme, calibrated on saliq's default rows. Prints a JSON line.

python benchmarks/scheme_error.py MODEL saliq mxfp4 --texts TEXT... --options '{"effort": "best"}'
python benchmarks/scheme_error.py MODEL modelopt:gptq nvfp4 --texts TEXT...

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
from transformers import AutoModelForCausalLM, AutoTokenizer

import saliq
from saliq.schemes.named import SCHEMES

WINDOWS, WINDOW = 12, 1024


def original(args, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)


def by_saliq(args, _tokenizer):
    scheme = {"int4": {}, "mlx": {"format": "mlx"}}.get(args.scheme, {"scheme": args.scheme})
    with tempfile.TemporaryDirectory() as scratch:
        out, dense = Path(scratch, "out"), Path(scratch, "dense")
        saliq.quantize(args.model, out, device=args.device, **scheme | args.options)
        if args.scheme in SCHEMES and SCHEMES[args.scheme].inputs:
            return saliq.load(out, device=args.device, dtype=torch.float32)
        saliq.convert(out, dense, format="dense", dtype="float32")
        return AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32).to(args.device)


def floor(args, _tokenizer):
    model, inputs = original(args), SCHEMES[args.scheme].inputs
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given: inputs.rounded(given[0]))
    return model


def by_llm_compressor(args, tokenizer):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = {"mxfp4": "MXFP4A16", "fp8": "FP8_DYNAMIC"}.get(args.scheme, args.scheme.upper())
    model, rows = original(args, "auto"), default_rows(tokenizer)[: args.rows]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows]),
        recipe=GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]),
        max_seq_length=ROW_LENGTH,
        num_calibration_samples=len(rows),
    )
    return model


def whole_rows(args, tokenizer):
    """For tools that take no short row."""
    rows = [row for row in default_rows(tokenizer) if len(row) == ROW_LENGTH]
    return torch.tensor(rows[: args.rows])


def by_auto_round(args, tokenizer):
    from auto_round import AutoRound

    rows = whole_rows(args, tokenizer)
    scheme = {"scheme": args.scheme.removesuffix("a16").upper()}
    if args.scheme == "fp8":
        scheme = {"scheme": "FP8_STATIC", "act_dynamic": True, "act_group_size": -1}
    if not SCHEMES[args.scheme].inputs:
        scheme |= {"act_bits": 16, "act_data_type": "float"}
    model, _ = AutoRound(
        original(args, "auto"),
        tokenizer,
        dataset=list(rows.split(1)),
        nsamples=len(rows),
        seqlen=ROW_LENGTH,
        device_map=args.device,
        low_cpu_mem_usage=False,
        **scheme | args.options,
    ).quantize()
    rounds_inputs = any(hasattr(module, "orig_layer") for module in model.modules())
    assert rounds_inputs == bool(SCHEMES[args.scheme].inputs)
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


@torch.no_grad()
def kl(reference, model, tokenizer, text):
    ids = torch.tensor(tokenizer(text.read_text("utf-8"), add_special_tokens=False).input_ids)
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW).to(reference.device)
    found = []
    for window in windows[:: max(1, len(windows) // WINDOWS)][:WINDOWS]:
        logits = (own(window, use_cache=False).logits[0, :-1] for own in (reference, model))
        expected, actual = (own.log_softmax(-1) for own in logits)
        found.append((expected.exp() * (expected - actual)).sum(-1).mean())
    return round(float(torch.stack(found).mean()), 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tool", help=f"{', '.join(TOOLS)}; modelopt takes :METHOD")
    parser.add_argument("scheme")
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--options", type=json.loads, default={}, help="for the tool")
    parser.add_argument("--rows", type=int, help="fewer, for another tool")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    name, *method = args.tool.split(":")
    model = TOOLS[name](args, tokenizer, *method).to(args.device).float().eval()
    reference = original(args)
    scores = {text.stem: kl(reference, model, tokenizer, text) for text in args.texts}
    asked = {"model": Path(args.model).name, "tool": args.tool, "scheme": args.scheme}
    print(json.dumps(asked | args.options | scores))


if __name__ == "__main__":
    main()
