"""`--calib self`."""

import json
import weakref
from itertools import repeat

import pytest
import torch
import transformers
from mock_hub import NAME, mock_hub
from runs import quantize
from tiny import save_tiny, tiny_model, tiny_tokenizer

import saliq
from saliq.calibration.openings import Draft
from saliq.quantization import own_text
from saliq.quantization.memory import budget
from saliq.quantization.opening import open_run, tokenizer_for
from saliq.quantization.run import Run
from saliq.recipe.settings import Recipe
from saliq.source import whole

CPU = torch.device("cpu")


def opened(folder, calib="self", recipe=None, **options):
    out = folder.with_name("never-written")
    run = Run(model=folder, out=out, recipe=recipe or Recipe(), device=CPU, calib=calib, **options)
    open_run(run, folder, fetched=out)
    return run


def sampled(folder, samples=5, seq_len=64, seed=0, adapter=None):
    run = opened(
        folder, recipe=Recipe(samples=samples, seq_len=seq_len, seed=seed), adapter=adapter
    )
    return own_text.sampled(run, tokenizer_for(run)).rows


@pytest.fixture
def certain():
    """A model whose next token is all but settled by those before it."""
    model = tiny_model()
    model.lm_head.weight.data *= 300
    return model


def share_foreseen(model, rows):
    """In the median row, just after its opening. Any one row may have come to another by then."""
    ids = torch.tensor(rows)
    foreseen = model(ids).logits[:, :-1, :257].argmax(-1) == ids[:, 1:]
    return foreseen[:, 32:44].float().mean(1).median()


@pytest.mark.slow
def test_rows_are_what_the_merged_model_would_write(certain, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(own_text, "has_fast_bfloat16", lambda _: False)
    folder = save_tiny(tmp_path / "model", model=certain)
    assert share_foreseen(certain, sampled(folder)) > 0.9
    lora = peft.LoraConfig(target_modules=["down_proj"], lora_alpha=200, init_lora_weights=False)
    adapted = peft.get_peft_model(certain, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    assert share_foreseen(adapted, sampled(folder, adapter=tmp_path / "adapter")) > 0.9
    assert share_foreseen(adapted, sampled(folder)) < 0.5


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.slow
def test_rows_are_full_varied_and_seeded(source, monkeypatch, in_bfloat16):
    monkeypatch.setattr(own_text, "has_fast_bfloat16", lambda _: in_bfloat16)
    rows = sampled(source)
    assert list(map(len, rows)) == [64] * 5
    assert len({tuple(row[:24]) for row in rows}) == 5
    assert max(map(max, rows)) < 257  # The model has 264 logits, and the tokenizer 257 tokens.
    assert rows == sampled(source) != sampled(source, seed=1)


@pytest.mark.slow
def test_a_question_goes_through_the_chat_template(source):
    dialogue = tiny_tokenizer().decode(sampled(source, samples=4, seq_len=400)[3])
    assert dialogue.startswith(("[user] ", "[system] "))
    assert "\n[assistant] " in dialogue


def test_an_end_or_a_loop_brings_a_new_opening():
    draft = Draft(repeat([7, 8]), stops={0}, separator=[9])
    assert [draft.add(token) for token in (1, 1, 5, 0, 1, 1, 6)] == [7, 8, 5, 0, 7, 8, 6]
    taken = [draft.add(token) for token in [1, 2] * 15]
    assert taken == [1, 2] * 13 + [9, 7, 8, 2]


def test_the_model_is_sampled_once_and_then_let_go(source, out, interrupt, monkeypatch, capsys):
    weights, real = [], whole.cache_bytes

    def spy(model, *rest):
        weights.append(weakref.ref(model.lm_head.weight))
        return real(model, *rest)

    monkeypatch.setattr(whole, "cache_bytes", spy)
    solved = interrupt(source, out, calib="self", device="cpu")
    assert [weight() for weight in weights] == [None]
    kept = json.loads(next(out.rglob("calibration.json")).read_text())["rows"]
    assert kept == sampled(source, samples=8, seq_len=48)
    monkeypatch.setattr(own_text, "sampled", None)
    report = quantize(source, out, calib="self", device="cpu", on_block=solved)
    assert solved == [0, 1, 2]
    assert report["calibration"]["origin"] == "the model's own samples"
    assert quantize(source, out, calib="self", progress=True, on_block=solved) == report
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(saliq.OutputError, match="calibration data"):
        quantize(source, out, calib=None, on_block=solved)


def test_what_cannot_be_sampled_is_refused_early(source, out, tmp_path, monkeypatch):
    monkeypatch.setattr("saliq.quantization.job.scan", None)
    headless = save_tiny(tmp_path / "headless", auto=transformers.AutoModel)
    with pytest.raises(saliq.CalibrationError, match="LlamaModel has no head"):
        quantize(headless, out, calib="self")
    with pytest.raises(saliq.CalibrationError, match="no columns"):
        quantize(source, out, calib="self", calib_column="text")
    with (
        mock_hub(source, tmp_path / "cache", monkeypatch),
        pytest.raises(saliq.CalibrationError, match="--stream-source"),
    ):
        quantize(NAME, out, calib="self", stream_source=True)
    monkeypatch.setattr(own_text, "_WORKING_ROOM", 1 << 30)
    with pytest.raises(saliq.ResourceError, match=r"whole model on cpu.*left of --max-memory"):
        quantize(
            source,
            out,
            calib="self",
            device="cpu",
            max_memory=budget.in_use(CPU).host + (900 << 20),
        )
    assert not out.exists()


def test_a_file_named_self_is_reached_by_its_path(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self").write_text("Some text of my own.")
    by_name, by_path = (opened(source, calib).calibration for calib in ("self", "./self"))
    assert "--calib ./self" in by_name.notes[0]
    assert tiny_tokenizer().decode(by_path.rows[0]) == "Some text of my own."


def test_the_head_is_not_repeated_for_each_row(tmp_path):
    source, rows = opened(save_tiny(tmp_path / "source")).source, torch.randint(200, (7, 5))
    with (
        whole.whole_model(source, CPU, torch.bfloat16) as model,
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        whole.continue_rows(model, rows, 6, lambda logits: logits.argmax(-1))
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    outputs, inputs = model.lm_head.weight.shape
    assert [inputs, outputs] in shapes and [len(rows), inputs, outputs] not in shapes
