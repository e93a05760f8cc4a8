"""A representative part of `python -m census`, and the published results of all of it."""

import re

import pytest
import torch
import transformers

import saliq
from census import checks
from census.configs import tiny_config
from census.ledger import RESULTS, read_verdicts
from census.specimens import build, random_text
from census.subjects import Subject, all_subjects
from census.tables import PAGE, refreshed
from census.verdicts import examine
from saliq.schemes import folding

# All that llm-awq or AutoAWQ handle and transformers has natively.
INHERITED = {
    "causal": """bloom cohere deepseek_v2 deepseek_v3 exaone falcon gemma gemma2 gpt_bigcode
        gpt_neox gptj llama minicpm3 mistral mixtral mpt opt phi3 qwen2 qwen3 qwen3_moe stablelm
        starcoder2""",
    "vision": "internvl llava llava_next qwen2_vl qwen2_5_vl qwen2_5_omni_thinker",
}
# Each does something that no other type here, or in test_hard_blocks.py, does.
UNUSUAL = [
    Subject("causal", "gemma3n_text"),  # keys and values shared between blocks
    Subject("causal", "gpt_oss"),  # transposed experts with biases
    Subject("causal", "jamba"),  # state-space layers, whose code reads a linear's weight
    Subject("causal", "llama4_text"),  # experts that are all multiplied at once
    Subject("causal", "xlm"),  # attention and MLP in separate stacks, and a cache that is always on
    Subject("causal", "zaya"),  # a linear that is called twice
    Subject("vision", "mllama"),  # blocks that only images reach
    Subject("encoder", "modernbert"),  # attention in both directions
    Subject("seq2seq", "fsmt"),  # a decoder with embeddings of its own, and positions first
    Subject("seq2seq", "t5"),  # two stacks, and a bias that each first block makes for the rest
    Subject("speech", "cohere_asr"),  # a feature extractor that gives more than tensors
]
MAIN = [Subject("causal", "llama"), Subject("causal", "mixtral"), Subject("vision", "llava")]
REFUSED = {
    Subject("causal", "dbrx"): "common interface for experts",
    Subject("causal", "rwkv"): "rewrites its own weights",
    Subject("vision", "blip-2"): "text alone",
    Subject("vision", "florence2"): "encoder-decoder",
}
FAMILIES = [Subject(kind, name) for kind, names in INHERITED.items() for name in names.split()]


def verdict_on(subject):
    if subject not in all_subjects():
        pytest.skip(f"transformers {transformers.__version__} has no {subject}")
    return examine(subject)


def quick_if_main(subject):
    return pytest.param(subject, marks=() if subject in MAIN else pytest.mark.slow)


@pytest.mark.parametrize("subject", [quick_if_main(s) for s in FAMILIES + UNUSUAL], ids=str)
def test_passes(subject):
    verdict = verdict_on(subject)
    assert verdict.outcome == "pass", verdict.detail
    assert verdict.groups != "0"


@pytest.mark.parametrize("subject", REFUSED, ids=str)
def test_is_refused_early_with_the_reason(subject):
    verdict = verdict_on(subject)
    assert verdict.outcome == "refused"
    assert REFUSED[subject] in verdict.detail


@pytest.mark.slow
def test_a_model_with_float32_positions_transcribes_in_bfloat16(monkeypatch):
    monkeypatch.setattr("saliq.quantization.own_text.has_fast_bfloat16", lambda _: True)
    assert verdict_on(Subject("speech", "speech_to_text")).outcome == "pass"


def test_a_wrong_fold_fails_the_census(monkeypatch):
    monkeypatch.setattr(folding, "fold_steps", lambda _producer, weight, *_: weight)
    verdict = examine(Subject("causal", "llama"))
    assert verdict.outcome == "FAILED"
    assert "the files differ from the run" in verdict.detail


def test_the_docs_are_those_of_the_kept_verdicts():
    page = PAGE.read_text("utf-8")
    version = re.search(r"With transformers (\S+):", page)[1]
    verdicts = read_verdicts(RESULTS / f"{version}.jsonl")
    assert page == refreshed(page), "Run `python -m census.tables`."
    assert {verdicts[subject].outcome for subject in FAMILIES} == {"pass"}
    assert "FAILED" not in {verdict.outcome for verdict in verdicts.values()}


@pytest.mark.slow
def test_a_model_that_also_speaks_has_its_text_part_quantized(tmp_path):
    speech = {
        "dit_config": {"enc_channels": [16] * 4 + [48], "num_embeds": 64},
        "bigvgan_config": {"upsample_initial_channel": 64},
    }
    config = tiny_config("qwen2_5_omni", token2wav_config=speech)
    model = build(transformers.AutoModelForMultimodalLM, config)
    model.save_pretrained(source := tmp_path / "source")
    torch.save({"Chelsie": {}}, source / "spk_dict.pt")
    calib = random_text(16, seed=1).tolist()
    report = saliq.quantize(source, tmp_path / "out", calib=calib, device="cpu", progress=False)
    assert [layer["name"].partition(".")[0] for layer in report["layers"]] == ["thinker"] * 14

    loaded = saliq.load(tmp_path / "out", torch.float32, "cpu")
    assert type(loaded) is type(model) and "Chelsie" in loaded.speaker_map
    kept = loaded.talker.state_dict()
    assert all(torch.equal(kept[name], t) for name, t in model.talker.state_dict().items())
    ids = random_text(2, seed=2)
    expected, actual = (checks.logits(m.thinker, ids) for m in (model, loaded))
    assert 0 < (actual - expected).norm() < 0.2 * expected.norm()
    assert loaded.generate(ids, generation_mode="text", thinker_max_new_tokens=2).shape == (2, 34)
