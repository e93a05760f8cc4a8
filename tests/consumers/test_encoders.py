"""Encoders and encoder-decoders, in the engines that are said to load them."""

import pytest
import torch
from consumers.families import SIZES
from consumers.judging import IDS
from hf.test_encoders import tiny_bert, tiny_t5
from hf.test_speech import save_recordings, save_whisper
from runs import quantize
from tiny import save_tiny

import saliq

pytestmark = pytest.mark.consumers

KINDS = {
    "bert": (lambda: tiny_bert(dtype=torch.bfloat16, **SIZES), "AutoModel", {}),
    "t5": (tiny_t5, "AutoModelForSeq2SeqLM", {"decoder_input_ids": IDS[:8]}),
}


@torch.no_grad()
def made(folder, kind):
    """The report, and the first output of the original and of the result."""
    make, _, more = KINDS[kind]
    report = quantize(save_tiny(folder / "source", model=make()), folder / "out", effort="awq")
    inputs = {name: torch.tensor([ids]) for name, ids in ({"input_ids": IDS} | more).items()}
    models = make().float(), saliq.load(folder / "out", "float32", "cpu")
    return report, *(model(**inputs)[0][0] for model in models)


@pytest.mark.parametrize("kind", KINDS)
def test_stock_transformers(stock, tmp_path, kind):
    report, original, ours = made(tmp_path, kind)
    seen = stock.observe(tmp_path / "out", IDS, auto=KINDS[kind][1], **KINDS[kind][2])
    assert report["engines"]["transformers"]["loads"] and seen.get("missing") == [], seen
    assert (seen["output"] - ours).norm() < 0.3 * (original - ours).norm()


@torch.no_grad()
def test_whisper_in_stock_transformers(stock, tmp_path):
    source, out = save_whisper(tmp_path / "source"), tmp_path / "out"
    report = quantize(source, out, effort="rtn", calib=save_recordings(tmp_path))
    inputs = {"input_features": torch.randn(8, 100).tolist(), "decoder_input_ids": IDS[:8]}
    seen = stock.observe(out, None, auto="AutoModelForSpeechSeq2Seq", **inputs)
    assert report["engines"]["transformers"]["loads"] and seen.get("missing") == [], seen
    loaded = saliq.load(out, "float32", "cpu")
    tensors = {name: torch.tensor([values]) for name, values in inputs.items()}
    original, ours = (m(**tensors)[0][0] for m in (type(loaded).from_pretrained(source), loaded))
    assert (seen["output"] - ours).norm() < 0.3 * (original - ours).norm()


def test_vllm_embeds(vllm, tmp_path):
    report, *outputs = made(tmp_path, "bert")
    seen = vllm.observe(tmp_path / "out", IDS, runner="pooling")
    assert report["engines"]["vllm"]["loads"] and "embedding" in seen, seen
    original, ours = (output[0] / output[0].norm() for output in outputs)
    assert (seen["embedding"] - ours).norm() < 0.3 * (original - ours).norm()
