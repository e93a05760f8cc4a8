"""`python -m awq.entry`, called in this process."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from crashes import ctrl_c_once_written
from evaluation.benchmarks_at_hand import accuracy, hub, usual_perplexity, write_task
from loopback import serving
from runtime.checkpoints import assert_same_output
from tiny import tiny_tokenizer
from tiny_falcon import save_falcon
from transformers import AutoModelForCausalLM

import saliq
from awq import entry
from awq._search_cache import SearchCache, write_cache
from awq._tasks import current_names, with_old_keys
from awq.quantize import smooth
from saliq.core.errors import SaliqError
from saliq.runtime.loading import SavedModel


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(entry, "_SAMPLES", 4)


def run(model, flags):
    entry.run(["--model_path", str(model), *shlex.split(flags)])


def dense(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    "grid",
    [
        "--w_bit 4 --q_group_size 32",
        "--w_bit 3 --q_group_size 64 --dtype bfloat16",
        "--w_bit 4 --q_group_size 32 --no_zero_point",
    ],
)
def test_search_then_fake_then_real_then_load(source, tmp_path, monkeypatch, capsys, grid):
    run(source, f"{grid} --run_awq --dump_awq found.pt")
    with hub(monkeypatch, tmp_path / "hub"):
        applied = f"{grid} --load_awq found.pt"
        run(source, f"{applied} --dump_fake fake --tasks wikitext --output_path fake.json")
        run(source, f"{applied} --q_backend real --dump_quant quant/w.pt")
        run(source, f"{applied} --q_backend real --tasks wikitext --output_path a/real.json")
        (bare := shutil.copytree(source, tmp_path / "bare")).joinpath("model.safetensors").unlink()
        limits = "--max_memory cpu:60KB"
        run(bare, f"{grid} --load_quant quant/w-v2.pt --tasks wikitext {limits}")
    expected = pytest.approx(usual_perplexity(dense("fake"), tiny_tokenizer(), 32), 0.01)
    assert float(capsys.readouterr().out.split()[-1]) == expected
    for file in ("fake.json", "a/real.json"):
        assert json.loads((tmp_path / file).read_text()) == {"ppl": expected}

    packed = saliq.load("quant/w-v2.pt", torch.float32, "cpu", model=source)
    assert_same_output(packed, dense("fake"), 0.05)
    norms = [each.model.layers[0].input_layernorm.weight for each in (packed, dense(source))]
    assert not torch.allclose(*norms, rtol=0.05)


def test_a_search_resumes_to_the_same_results(source, capfd, jobs):
    flags = "--w_bit 4 --q_group_size 32 --run_awq --dump_awq"
    run(source, f"{flags} unbroken.pt")
    with ctrl_c_once_written("block-00000.json"):
        run(source, f"{flags} resumed.pt")
    run(source, f"{flags} resumed.pt")
    assert "Resuming after block 1 of 2" in capfd.readouterr().err
    found = [torch.load(name) for name in ("unbroken.pt", "resumed.pt")]
    tensors = [[item[-1] for item in each["scale"] + each["clip"]] for each in found]
    torch.testing.assert_close(*tensors, atol=0, rtol=0)
    assert not any(jobs.iterdir())


def test_an_activations_scale_survives_both_dumps(tmp_path):
    folder = save_falcon(tmp_path / "falcon", legacy=True)
    names = ("transformer.h.0.mlp.act", ("transformer.h.0.mlp.dense_4h_to_h",))
    write_cache(tmp_path / "found.pt", SearchCache([(*names, torch.linspace(0.5, 2, 256))], []))
    flags = "--w_bit 4 --q_group_size 64 --load_awq found.pt"
    run(folder, f"{flags} --dump_fake fake")
    run(folder, f"{flags} --q_backend real --dump_quant v2.pt")
    assert_same_output(saliq.load("v2.pt", "float32", "cpu", model=folder), dense("fake"), 0.02)


@pytest.mark.slow
def test_lm_eval_tasks_on_an_offloaded_float_model(source, tmp_path, monkeypatch, capsys):
    pytest.importorskip("lm_eval")
    task = write_task(tmp_path, monkeypatch)
    run(source, f"--tasks {task} --batch_size 2 --max_memory cpu:200KB --output_path out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["config"]["model"] == str(source)
    expected = accuracy(dense(source), tiny_tokenizer())
    assert results["results"]["sums"]["acc"] == pytest.approx(expected)
    assert "|sums" in capsys.readouterr().out


def test_tasks_keep_their_old_names():
    typed = ["hendrycksTest-anatomy", "truthfulqa_mc", "piqa"]
    assert current_names(typed) == ["mmlu_anatomy", "truthfulqa_mc1", "truthfulqa_mc2", "piqa"]
    results = with_old_keys({"results": {"mmlu_anatomy": {"acc,none": 0.5}}}, typed)
    assert results["results"]["hendrycksTest-anatomy"] == {"acc,none": 0.5, "acc": 0.5}


@pytest.mark.slow
def test_the_nvila_flow(tmp_path, monkeypatch):
    pytest.importorskip("av")
    from pictures import save_picture, save_video
    from tiny_vila import save_tiny_vila

    root = save_tiny_vila(tmp_path / "NVILA", llm={"max_position_embeddings": 64})
    save_video(tmp_path / "clip.mp4")
    save_picture(tmp_path / "still.png", 0)
    grid = "--w_bit 4 --q_group_size 32 --vila-20"
    with serving({"/clip.mp4": (tmp_path / "clip.mp4").read_bytes()}) as address:
        smoothing = f"--smooth_scale --media_path {address}/clip.mp4 still.png --act_scale_path"
        run(root, f"{grid} {smoothing} cache/tower.pt")
        with monkeypatch.context() as patch, pytest.raises(SaliqError, match="larger than"):
            patch.setattr(smooth, "MAX_DOWNLOAD_BYTES", 100)
            run(root, f"{grid} {smoothing} cache/other.pt")
    maxima = torch.load("cache/tower.pt")["vision_tower.vision_model.encoder.layers.0.mlp.fc1"]
    assert maxima.dtype == torch.float32
    assert (maxima > 0).all()
    # The scales exist now, so the video is not needed again.
    run(root, f"{grid} {smoothing} cache/tower.pt --run_awq --dump_awq cache/NVILA.pt")
    run(root / "llm", f"{grid} --load_awq cache/NVILA.pt --q_backend real --dump_quant w.pt")
    assert saliq.load("w-v2.pt", model=root).llm.config.quantization_config["group_size"] == 32


def test_an_existing_search_ends_the_run_at_once(tmp_path, capsys):
    (tmp_path / "found.pt").write_text("kept")
    run("absent", "--w_bit 4 --run_awq --dump_awq found.pt")
    assert "nothing to do" in capsys.readouterr().out
    assert (tmp_path / "found.pt").read_text() == "kept"


def test_flags_without_effect_are_named(source, caplog):
    run(source, "--auto_parallel --dump_fake out --smooth_scale --media_path a --act_scale_path b")
    for flag in ("--auto_parallel", "--dump_fake", "--smooth_scale"):
        assert caplog.text.count(flag) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--w_bit 4 --run_awq", "--dump_awq"),
        ("--run_awq --dump_awq a.pt", "--w_bit"),
        ("--w_bit 1", "from 2 to 8"),
        ("--w_bit 4 --dump_quant a.pt", "--q_backend real"),
        ("--w_bit 8 --q_backend real", "at most 4"),
        ("--w_bit 4 --q_group_size 48 --run_awq --dump_awq a.pt", "does not divide"),
        ("--w_bit 4 --run_awq --dump_awq .", "is a folder"),
        ("--w_bit 4 --dump_fake {source}", "is the original"),
        ("--w_bit 4 --load_awq absent.pt", "No such file"),
        ("--load_quant absent.pt", "No such file"),
        ("--load_quant {source}/model.safetensors", "no packed weights"),
        ("--max_memory 10GiB", "0:10GiB"),
        ("--max_memory gpu:10GiB", "GPU's number"),
        ("--smooth_scale --vila-20", "--media_path"),
        ("--smooth_scale --vila-20 --media_path a.mp4 --act_scale_path b.pt", "not the root"),
    ],
)
def test_mistakes_are_refused_before_loading(source, monkeypatch, flags, message):
    monkeypatch.setattr(SavedModel, "load_folder", lambda *_: pytest.fail("It was loaded."))
    with pytest.raises(SaliqError, match=message):
        run(source, flags.format(source=source))


def test_an_error_is_one_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["entry", "--model_path", "absent/model"])
    monkeypatch.setattr(entry, "_set_up_output", lambda: None)
    with pytest.raises(SystemExit, match=r"^Error: No such folder: absent/model$"):
        entry.main()
