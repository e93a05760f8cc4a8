"""Encoders, and encoder-decoders that write text from text."""

import pytest
import torch
import transformers
from crashes import Stored, paging
from runs import ROWS, quantize, weight_bytes
from tiny import save_tiny, tiny_model

import saliq
import saliq.kernels
from saliq.hf.text_inputs import text_inputs
from saliq.solver.drift import without_outliers

T5 = {"d_ff": 128, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 1}
UNEVEN = [row[: 48 - 3 * index] for index, row in enumerate(ROWS)]


def tiny_t5(**overrides):
    settings = T5 | {"initializer_factor": 0.5} | overrides
    return tiny_model("t5", auto=transformers.AutoModelForSeq2SeqLM, **settings)


def tiny_bert(**overrides):
    return tiny_model("bert", auto=transformers.AutoModel, **overrides)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("t5"), model=tiny_t5())


@pytest.fixture(scope="module")
def finished(t5, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, quantize(t5, out, calib=UNEVEN)


def test_the_decoder_goes_on_with_what_the_encoder_has_read():
    config = transformers.T5Config(eos_token_id=2, decoder_start_token_id=1)
    inputs = text_inputs(config, [[10, 11, 12, 13, 14], [20, 21], [30]])
    assert inputs["input_ids"].tolist() == [[10, 11, 2], [20, 2, 2], [2, 2, 2]]
    assert inputs["decoder_input_ids"].tolist() == [[1, 12, 13], [1, 21, 21], [1, 1, 1]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]


def test_both_stacks_are_packed_and_generate(finished):
    out, report = finished
    assert len(report["layers"]) == 2 * 6 + 2 * 10 and list(report["float_layers"]) == ["lm_head"]
    assert report["engines"]["transformers"]["loads"] and not report["engines"]["vllm"]["loads"]
    card = (out / "README.md").read_text()
    assert "AutoModelForSeq2SeqLM.from_pretrained" in card and "vllm serve" not in card

    saliq.convert(out, dense := out.with_name("dense"), "dense", dtype="float32")
    models = saliq.load(out, "float32", "cpu"), type(tiny_t5()).from_pretrained(dense)
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True}
    with saliq.kernels.exact():
        found, expected = (
            model.generate(torch.tensor(ROWS[:1]), return_dict_in_generate=True, **settings).logits
            for model in models
        )
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("blocks", [2, 3])
def test_a_run_resumes_between_the_stacks_and_in_the_decoder(t5, finished, tmp_path, blocks):
    with pytest.raises(KeyboardInterrupt):
        quantize(t5, tmp_path, calib=UNEVEN, on_block=Stored(after=blocks))
    quantize(t5, tmp_path, calib=UNEVEN, on_block=(solved := Stored()))
    assert solved == list(range(blocks, 4))
    assert weight_bytes(tmp_path) == weight_bytes(finished[0])


def test_with_its_streams_on_the_disk_and_a_packed_head(t5, finished, tmp_path):
    with paging(tmp_path / "paged"):
        quantize(t5, tmp_path / "paged", calib=UNEVEN)
    assert weight_bytes(tmp_path / "paged") == weight_bytes(finished[0])
    report = quantize(t5, tmp_path / "head", calib=UNEVEN, head_bits=8)
    assert report["held_out"]["kl"] == pytest.approx(finished[1]["held_out"]["kl"], rel=0.2)
    inputs = text_inputs(tiny_t5().config, ROWS)
    found, expected = (
        saliq.load(f, "float32", "cpu")(**inputs) for f in (tmp_path / "head", finished[0])
    )
    assert (found.logits - expected.logits).norm() < 0.03 * expected.logits.norm()


@pytest.mark.parametrize(
    "options", [{"effort": "best"}, {"target_bits": 3.5}, {"rotate": True}, {"calib": "self"}]
)
def test_what_needs_one_stack_is_refused(t5, tmp_path, options):
    with pytest.raises(saliq.SettingsError, match="is an encoder-decoder"):
        quantize(t5, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_an_encoder_is_scored_on_its_hidden_states(tmp_path):
    source = save_tiny(tmp_path / "source", model=(model := tiny_bert()))
    report = quantize(source, out := tmp_path / "out", effort="rtn", calib=ROWS[-2:])
    reported = report["held_out"]["hidden_states"]
    with torch.no_grad():
        models = model, saliq.load(out, "float32", "cpu")
        expected, found = (each(torch.tensor(ROWS[-2:])).last_hidden_state for each in models)
    error = (found - expected).square().sum() / expected.square().sum()
    assert reported["by_kind"]["calibration"] == pytest.approx(float(error), rel=0.03)
    for file in (out / "README.md", saliq.report(out)):
        assert f"{reported['error']:.2%}" in file.read_text("utf-8")


def test_a_loud_tokens_drift_does_not_outweigh_the_others():
    drift = torch.tensor([[3.0, 4.0], [0.0, 5.0], [0.0, 0.0], [600.0, 800.0], [6.0, 0.0]])
    expected = drift.clone()
    expected[3] = torch.tensor([9.0, 12.0])
    torch.testing.assert_close(without_outliers(drift), expected)
