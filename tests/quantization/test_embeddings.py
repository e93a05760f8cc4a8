"""`--embedding-bits`."""

import pickle

import pytest
import torch
from conversion.samples import edit_tensors
from runs import quantize
from runtime.checkpoints import edit_json, read_tensors
from tiny import save_tiny, tiny_model
from transformers import AutoModelForCausalLM

import saliq
from saliq.core.files import read_json
from saliq.engine.runners.fused import fast_path
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe
from saliq.runtime.stored import dequantize

TABLE = "model.embed_tokens"
IDS = torch.arange(8, 48)[None]


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def loaded(folder):
    return saliq.load(folder, torch.float32, "cpu")


def made(tmp_path, family="llama", is_tied=False, **options):
    source = save_tiny(tmp_path / "source", model=tiny_model(family, tie_word_embeddings=is_tied))
    report = quantize(source, tmp_path / "out", **{"embedding_bits": 4} | options)
    return tmp_path / "out", report


def as_dense(folder):
    saliq.convert(folder, folder.parent / "dense", "dense", dtype="float32")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder.parent / "dense", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_alike(model, other, tolerance=2e-3):
    torch.testing.assert_close(logits(model), logits(other), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "is_tied", "options"),
    [
        ("llama", False, {}),
        ("llama", True, {"embedding_bits": 8}),
        ("llama", True, {"rotate": True, "head_bits": 4}),
        ("llama", True, {"format": "mlx"}),
        ("llama", False, {"effort": "best", "embedding_bits": 2}),
        ("gemma3_text", True, {}),  # Its class scales what is looked up.
    ],
)
def test_the_table_is_packed_and_computes_as_its_dense_copy(tmp_path, family, is_tied, options):
    out, report = made(tmp_path, family, is_tied, **options)
    assert TABLE in [layer["name"] for layer in report["layers"]]
    assert not read_tensors(out).get(f"{TABLE}.weight", IDS).is_floating_point()
    assert_alike(loaded(out), as_dense(out))
    predicted = inspect(tmp_path / "source", Recipe(**{"embedding_bits": 4} | options), False)
    assert predicted["embedding_bits"] == options.get("embedding_bits", 4)


def test_the_report_counts_their_error(tmp_path):
    kl = [
        made(tmp_path / str(bits), bits=8, embedding_bits=bits)[1]["held_out"]["kl"]
        for bits in (8, 2)
    ]
    assert kl[1] > 20 * kl[0]


def test_they_stay_packed_on_the_fast_path_and_through_saving(tmp_path):
    model = loaded(made(tmp_path, "gemma3_text", True)[0])
    table = model.get_input_embeddings()
    assert not list(table.parameters()) and sum(t.nbytes for t in table.buffers()) < 264 * 64
    assert fast_path(model) is not None
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = model.generate(IDS, disable_compile=True, **options)
    assert torch.equal(model.generate(IDS, **options), expected)
    model.save_pretrained(tmp_path / "saved")
    before = logits(model)
    assert torch.equal(logits(loaded(tmp_path / "saved")), before)
    assert torch.equal(pickle.loads(pickle.dumps(table))(IDS), table(IDS))
    dequantize(model)
    assert type(table).__name__ == "Gemma3TextScaledWordEmbedding"
    torch.testing.assert_close(logits(model), before, atol=2e-3, rtol=2e-3)


def test_another_tools_tied_table_serves_as_the_head(tmp_path):
    """As compressed-tensors writes it: one table, which only its class names."""
    out, _ = made(tmp_path, effort="rtn", embedding_bits=8)
    entry = read_json(out / "config.json")["quantization_config"]
    entry["config_groups"]["group_1"]["targets"] = ["Embedding"]
    edit_json(out / "config.json", tie_word_embeddings=True, quantization_config=entry)
    edit_tensors(out, {"lm_head.weight": None})
    (out / "saliq-report.json").unlink()
    model = loaded(out)
    assert torch.equal(model.lm_head.weight + 0, model.get_input_embeddings().weight + 0)
    assert_alike(model, as_dense(out))
    (finding,) = (
        f for f in inspect(out, Recipe(), False)["engines"]["vllm"]["findings"] if f["fatal"]
    )
    assert "ties a head only to float" in finding["problem"]


def test_an_interrupted_run_gives_the_same_bytes(tmp_path):
    def stop(*_):
        raise InterruptedError

    out, _ = made(tmp_path, is_tied=True)
    with pytest.raises(InterruptedError):
        quantize(tmp_path / "source", tmp_path / "again", embedding_bits=4, on_block=stop)
    quantize(tmp_path / "source", tmp_path / "again", embedding_bits=4)
    torch.testing.assert_close(read_tensors(tmp_path / "again"), read_tensors(out), atol=0, rtol=0)


def test_converting_keeps_them_or_refuses(tmp_path):
    out, _ = made(tmp_path, effort="rtn")
    for format in "compressed-tensors", "mlx", "gguf":
        saliq.convert(out, tmp_path / format, format)
        assert_alike(loaded(tmp_path / format), loaded(out), tolerance=0.01)  # Minima are rounded.
    assert f"{TABLE}.weight_zero_point" not in read_tensors(tmp_path / "compressed-tensors")
    with pytest.raises(saliq.SettingsError, match="cannot hold packed embeddings"):
        saliq.convert(out, tmp_path / "awq", "awq")


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"format": "gptq"}, "cannot hold packed embeddings"),
        ("llama", {"scheme": "fp8"}, "for integer weights"),
        ("llama", {"embedding_bits": 7}, "cannot be written"),
        ("llama", {"embedding_bits": 3, "target": "vllm"}, "embeddings of 3 bits"),
        ("mixtral", {"target": "vllm"}, "not known to take the embeddings"),
    ],
)
def test_what_cannot_run_is_refused_first(tmp_path, family, options, reason):
    with pytest.raises(saliq.SettingsError, match=reason):
        made(tmp_path, family, **options)
