"""Gives the result of no flags, for every model type that vLLM names, to both engines.

    PYTHONPATH=tests python -m consumers.sweep [TYPE ...]

The models are the census's, widened to sizes that vLLM has kernels for. A row for each goes to
census/results/engines.jsonl as it arrives. `make test-consumers` installs the engines.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from consumers.engines import INSTALLED, Engine, Transformers
from consumers.judging import IDS, outcome
from transformers.models.auto import modeling_auto

import saliq
from census import configs, sizes, specimens
from census.subjects import all_subjects

RESULTS = Path(__file__).parents[2] / "census/results/engines.jsonl"
UNSCALED = {"chunk_size", "mamba_chunk_size", "num_position_embeddings", "image_size"}
DOUBLED = {name for name, size in sizes.CEILINGS.items() if 16 <= size <= 128} - UNSCALED
DOUBLED |= {"rotary_dim", "attention_hidden_size", "attention_head_dim", "mamba_headdim"}
DOUBLED |= {"mrope_section", "mamba_dt_rank", "time_step_rank"}
# Eight, so that a router could be packed. Every token takes all, so that rounding tips no choice.
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
EXPERT_COUNTS += ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk")
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"qk_head_dim": 192, "head_dim": 64}
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8}
SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# What published configs have and vLLM reads, though transformers' defaults lack it.
PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"topk_group": 1, "n_group": 1},
    "falcon": {"ffn_hidden_size": 512},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 32},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128},
    "mellum": {"num_nextn_predict_layers": 0},
    "olmo_hybrid": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "lfm2": {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 256},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
}
# Its fused CPU operations misread latent attention's queries, even in float.
OPTIONS = {"skip_tokenizer_init": True, "compilation_config": {"custom_ops": ["none"]}}


def widened(name, value):
    if isinstance(value, list):
        return [widened(name, each) for each in value]
    if not isinstance(value, dict):
        if type(value) is not int or value < 2:
            return value
        return 8 if name in EXPERT_COUNTS else value * 2 if name in DOUBLED else value
    settings = {key: widened(key, each) for key, each in value.items()}
    changes = DELTA_NET | ({"sliding_window": 128} if settings.get("sliding_window") else {})
    if settings.get("kv_lora_rank"):
        changes |= LATENT
        settings |= {} if settings["model_type"] in ("deepseek_v2", "minicpm3") else SIGMOID
    settings |= {key: each for key, each in changes.items() if key in settings}
    return settings | PUBLISHED.get(settings.get("model_type"), {})


def save_specimen(subject, folder):
    usual = configs.tiny_config(subject.model_type)
    model = specimens.build(subject.auto_class, usual.from_dict(widened("", usual.to_dict())))
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed" not in name:
            parameter.mul_(0.6)  # It is twice as wide as its values were drawn for.
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def subjects():
    [registry] = INSTALLED.glob("vllm/lib/*/site-packages/vllm/model_executor/models/registry.py")
    known = set(re.findall(r'"(\w+)": \(', registry.read_text()))
    with_vision = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | with_vision
    for subject in all_subjects():
        is_whole = (subject.kind == "vision") == (subject.model_type in with_vision)
        if subject.kind in ("causal", "vision") and is_whole and names[subject.model_type] in known:
            yield subject


def judged(subject, vllm, stock, folder):
    try:
        source = save_specimen(subject, folder / "source")
        options = {"effort": "rtn", "calib": [IDS] * 4, "seq_len": 32, "progress": False}
        report = saliq.quantize(source, folder / "out", **options)
    except saliq.SaliqError:
        return {"skipped": "saliq refuses it"}
    except Exception as error:
        return {"skipped": f"no tiny model ({type(error).__name__})"}
    options = OPTIONS | {"language_model_only": subject.kind == "vision"}
    row = {
        "format": report["recipe"]["format"],
        "expected": {engine: verdict["loads"] for engine, verdict in report["engines"].items()},
        "transformers": outcome(stock, folder / "out"),
        "vllm": outcome(vllm, folder / "out", **options),
    }
    if row["transformers"].startswith("wrong: off"):  # Some models magnify bfloat16's rounding.
        row["transformers"] = outcome(stock, folder / "out", widened=True)
    if row["vllm"] != "right":
        row["vllm_in_float"] = outcome(vllm, source, **options)
    return row


def shortened(value, folder):
    return value.replace(str(folder), "")[:100] if isinstance(value, str) else value


class Folders:
    """What the engines need of pytest's `tmp_path_factory`."""

    def __init__(self, root):
        self._root = root

    def mktemp(self, name):
        return Path(tempfile.mkdtemp(prefix=name, dir=self._root))


def main(wanted):
    transformers.logging.set_verbosity_error()
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    rows = {row["type"]: row for row in map(json.loads, lines)}
    with tempfile.TemporaryDirectory() as root:
        folders = Folders(root)
        vllm = Engine(INSTALLED / "vllm/bin/python", "load_vllm.py", folders)
        stock = Transformers(folders)
        for subject in subjects():
            if subject.model_type in wanted or not wanted:
                folder = folders.mktemp("model")
                row = {"type": subject.model_type} | judged(subject, vllm, stock, folder)
                rows[row["type"]] = {key: shortened(value, folder) for key, value in row.items()}
                RESULTS.write_text("".join(f"{json.dumps(rows[name])}\n" for name in sorted(rows)))
        vllm.close()
        stock.close()


if __name__ == "__main__":
    main(sys.argv[1:])
