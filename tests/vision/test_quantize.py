import gc
import json
import shutil
import weakref

import pytest
import torch
import transformers
from crashes import Stored, paging
from pictures import picture, save_picture, save_video
from safetensors.torch import load_file, save_file
from teams import in_ranks
from tiny import save_tiny
from typer.testing import CliRunner
from vision_results import CPU, contents, divergence

import saliq
from saliq.cli import app
from saliq.core.text import printable
from saliq.engine.prompt import Prompter
from saliq.quantization.memory.chunking import Chunking
from saliq.runtime.loading import SavedModel
from saliq.solver.statistics import Accumulator
from saliq.vision import int8
from saliq.vision.images import read_image
from saliq.vision.prompts import Prompt
from saliq.vision.vila.tower import Tower


def quantize(source, out, **options):
    defaults = {"samples": 8, "seq_len": 128, "device": "cpu", "progress": False}
    return saliq.quantize(source, out, **defaults | options)


def tensors(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


@pytest.fixture(scope="module")
def int8_vila(vila, album, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8") / "out"
    return out, quantize(vila, out, calib=album, vision="w8a8")


@pytest.mark.parametrize("model", ["llava", "qwen", "vila"])
def test_calibrating_on_pictures_beats_plain_rounding_on_others(model, request, album, tmp_path):
    source = request.getfixturevalue(model)
    report = quantize(source, tmp_path / "standard", calib=album)
    quantize(source, tmp_path / "rtn", effort="rtn")
    assert divergence(source, tmp_path / "standard") < 0.8 * divergence(source, tmp_path / "rtn")
    # Two rows of a question and the template's ending, without the pictures' positions.
    assert 2 * 30 < report["held_out"]["by_kind"]["media"]["tokens"] < 2 * 55


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen", "vila"])
def test_pictures_paged_out_or_shared_among_ranks(model, request, album, tmp_path):
    source, options = request.getfixturevalue(model), {"calib": album, "samples": 4}
    alone = quantize(source, tmp_path / "parked", **options)
    shared = options | {"seq_len": 128, "group_size": None, "device": "cpu"}
    assert in_ranks(2, source, tmp_path / "ranks", **shared) == [0, 0]
    report = json.loads((tmp_path / "ranks" / "saliq-report.json").read_text())
    assert report["held_out"]["kl"] == pytest.approx(alone["held_out"]["kl"], rel=0.2)

    with paging(tmp_path / "paged"):
        quantize(source, tmp_path / "paged", **options)
    assert contents(tmp_path / "paged") == contents(tmp_path / "parked")


@pytest.mark.slow
def test_statistics_do_not_depend_on_the_micro_batch(qwen, album, tmp_path, monkeypatch):
    """Mixed image sizes beside rows of text, with room for 1, 3 and 4 rows in a batch."""
    pictures = sorted(album.iterdir())[:4]
    texts = [f"Row {n} has no picture. " + "ab" * n for n in range(4)]
    rows = [*({"image": path, "question": "What is it?"} for path in pictures), *texts]

    model = transformers.AutoModelForImageTextToText.from_pretrained(qwen).requires_grad_(False)
    seen = []
    linear = model.model.language_model.layers[1].mlp.down_proj
    linear.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    prompter = Prompter(qwen)
    for path in pictures:
        image = read_image(path)
        model(**prompter.encode_turn([image, "What is it?"], None, False).inputs(model))
    for text in texts:
        model(**prompter.encode_raw([text.strip()]).inputs(model))
    expected = torch.cat(seen)

    monkeypatch.setattr("saliq.core.products.has_fast_bfloat16", lambda _: False)
    given, add = {}, Accumulator.add
    monkeypatch.setattr(
        Accumulator,
        "add",
        lambda s, x, *rest: (given.setdefault(s, []).append(x), add(s, x, *rest)),
    )
    batches = []
    for size in (1, 3, 4):
        monkeypatch.setattr(Chunking, "fastest", lambda _, size=size: Chunking(28 * size, 1 << 29))
        quantize(qwen, tmp_path / str(size), calib=rows, samples=16, effort="awq")
        *_, last = given.values()
        found = torch.cat(last)
        assert len(found) == len(expected)
        torch.testing.assert_close(found.T @ found, expected.T @ expected, atol=1e-2, rtol=1e-4)
        batches.append(len(last))
        written = tensors(tmp_path / str(size))
        tower = {key: tensor for key, tensor in tensors(qwen).items() if "visual" in key}
        assert tower and all(torch.equal(written[key], tensor) for key, tensor in tower.items())
    assert batches == [4 + 4, 4 + 2, 4 + 1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llava", "vila"])
def test_the_tower_runs_once_a_row_and_no_pixels_outlive_it(
    model, request, album, tmp_path, monkeypatch
):
    pixels, calls, alive = [], [], []

    def spy(owner, name, after):
        original = getattr(owner, name)

        def method(*args, **kwargs):
            after(result := original(*args, **kwargs))
            return result

        monkeypatch.setattr(owner, name, method)

    def count_alive(*_):
        gc.collect()
        alive.append(sum(reference() is not None for reference in pixels))

    spy(
        Prompt,
        "inputs_on",
        lambda x: pixels.append(weakref.ref(x["pixel_values"].untyped_storage())),
    )
    tower = Tower if model == "vila" else transformers.CLIPVisionModel
    spy(tower, "forward", lambda _: calls.append(1))
    rows = [{"image": path, "caption": "Colours."} for path in sorted(album.iterdir())[:3]]
    quantize(request.getfixturevalue(model), tmp_path / "out", calib=rows, on_block=count_alive)
    assert (len(pixels), len(calls), alive) == (3, 3, [0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options"), [("llava", {}), ("vila", {"vision": "w8a8"})])
def test_a_run_resumes_to_the_same_bytes_though_its_pictures_moved(
    model, options, request, album, tmp_path
):
    source, out = request.getfixturevalue(model), tmp_path / "out"
    quantize(source, tmp_path / "whole", calib=album, **options)
    first = shutil.copytree(album, tmp_path / "first")
    with pytest.raises(KeyboardInterrupt):
        quantize(source, out, calib=first, **options, on_block=Stored(after=1))
    assert not (out / "config.json").exists()

    for path in first.iterdir():
        read_image(path).rotate(180).save(path)
    with pytest.raises(saliq.OutputError, match="--calib"):
        quantize(source, out, calib=first, **options)
    shutil.rmtree(first)
    quantize(source, out, calib=album, **options)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_vila_result_keeps_the_layout(vila, tmp_path):
    source, out = shutil.copytree(vila, tmp_path / "source"), tmp_path / "out"
    (source / "README.md").write_text("A model card.")
    config = json.loads((source / "config.json").read_text())
    paths = {"llm_cfg": str(source / "llm"), "vision_tower_cfg": "/gone/tower"}
    (source / "config.json").write_text(json.dumps(config | paths))
    report = quantize(source, out, effort="rtn")

    written, original = contents(out), contents(source)
    assert written.keys() == report["files"].keys()
    outside = {name for name in original if not name.startswith(("llm/", "config.json"))}
    assert len(outside) == 6 and written["README.md"].endswith(b"\nA model card.\n")
    assert all(written[name] == original[name] for name in outside - {"README.md"})
    llm = json.loads(written["llm/config.json"])
    assert llm["quantization_config"]["quant_method"] == "awq"
    assert json.loads(written["config.json"]) == config | {"llm_cfg": llm}
    assert type(saliq.load(out / "llm", device="cpu")).__name__ == "Qwen2ForCausalLM"

    assert quantize(source, out, effort="rtn") == report
    with pytest.raises(saliq.OutputError, match="--vision"):
        quantize(source, out, effort="rtn", vision="w8a8")
    again = quantize(source, out, effort="rtn", vision="w8a8", overwrite=True)
    assert again["vision"]["smoothed_on"] == "drawn pictures"
    assert contents(out).keys() == again["files"].keys()
    with pytest.raises(saliq.ModelError, match="already quantized"):
        quantize(out, tmp_path / "twice")


@torch.no_grad()
def test_the_int8_tower_is_stored_and_run_as_int8(vila, int8_vila, monkeypatch):
    out, report = int8_vila
    stored, original = tensors(out / "vision_tower"), tensors(vila / "vision_tower")
    assert sum(tensor.dtype == torch.int8 for tensor in stored.values()) == 3 * 6
    assert not any(k.endswith(("proj.weight", "fc1.weight")) and ".encoder." in k for k in stored)
    assert all(torch.equal(stored[k], t) for k, t in original.items() if ".encoder." not in k)

    products, product = [], int8.int8_product
    monkeypatch.setattr(int8, "int8_product", lambda x, w: products.append(x) or product(x, w))
    pixels = Prompter(vila).encode_raw([picture(90)]).extras["pixel_values"][:8]
    found = saliq.load(out, torch.float32, CPU).vision_tower(pixels)
    assert [inputs.dtype for inputs in products] == [torch.int8] * 2 * 6

    tower = SavedModel(vila).load(torch.float32, CPU).vision_tower
    expected = tower(pixels)
    int8.to_int8(tower)
    error, unsmoothed = ((x - expected).norm() / expected.norm() for x in (found, tower(pixels)))
    assert error < unsmoothed / 2
    assert report["vision"]["feature_error"] == pytest.approx(error, rel=0.5)
    assert report["vision"]["smoothed_on"] == "calibration media"


@pytest.mark.gpu
def test_a_gpu_replays_the_int8_tower_on_its_kernels(vila, int8_vila):
    pixels = Prompter(vila).encode_raw([picture(90)]).extras["pixel_values"][:8]
    expected = saliq.load(int8_vila[0], torch.float32, CPU).vision_tower(pixels)
    tower = saliq.load(int8_vila[0], torch.float16, "cuda").vision_tower
    for tiles in slice(None), slice(1), slice(1, 2):
        assert (tower(pixels[tiles]).cpu() - expected[tiles]).norm() < 0.03 * expected[tiles].norm()
    assert len(tower.through_layers._graphs) == 2
    assert not any(isinstance(module, int8.Int8Linear) for module in tower.modules())


def test_a_newer_int8_format_is_refused(int8_vila, tmp_path):
    folder = shutil.copytree(int8_vila[0], tmp_path / "a")
    path = folder / "vision_tower" / "config.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(saliq.ModelError, match=r"format version 2.*Upgrade"):
        saliq.load(folder, device="cpu")


def test_refusals_come_before_any_work(vila, llava, album, tmp_path):
    damaged = shutil.copytree(vila, tmp_path / "damaged")
    path = damaged / "mm_projector" / "model.safetensors"
    save_file({k: v * torch.nan for k, v in load_file(path).items()}, path)
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    cases = [
        (llava, {"vision": "w8a8"}, "is for VILA checkpoints"),
        (damaged, {}, "mm_projector holds values that are out of range"),
        (vila, {"calib": tmp_path / "broken.png"}, "broken.png is not a JPEG"),
        (llava, {"calib": [{"images": [picture()] * 64, "text": "Many."}]}, "may have 1,024"),
        (save_tiny(tmp_path / "text"), {"calib": album}, "this model reads only text"),
    ]
    for source, options, message in cases:
        with pytest.raises(saliq.SaliqError, match=message):
            quantize(source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()


def test_video_is_calibrated_on(vila, tmp_path):
    pytest.importorskip("av")
    save_video(tmp_path / "a.mp4")
    (tmp_path / "a.csv").write_text("video,question,answer\na.mp4,Why?," + "Because. " * 40)
    report = quantize(vila, tmp_path / "out", calib=tmp_path / "a.csv", effort="awq")
    # Four frames pooled in pairs, of nine features and a newline each; then --seq-len of text.
    assert report["calibration"]["tokens"] == len("[user] ") + 2 * 10 - 1 + 128


def test_generate_shows_the_model_images_and_video(int8_vila, tmp_path):
    pytest.importorskip("av")
    out = int8_vila[0]
    image, video = save_picture(tmp_path / "a.png"), save_video(tmp_path / "a.mp4")
    command = ["generate", str(out), "--prompt", "Hi", "--device", "cpu", "--max-new-tokens", "6"]
    media = ["--image", str(image), "--video", str(video), "--frames", "2"]
    result = CliRunner().invoke(app, [*command, *media], catch_exceptions=False)

    model, prompter = saliq.load(out, device="cpu"), Prompter(out)
    prompt = prompter.encode_turn([picture(), prompter.read_video(video, 2), "Hi"], None, False)
    tokens = model.generate(**prompt.inputs(model), max_new_tokens=6)[0, len(prompt.ids) :]
    reply = prompter.tokenizer.decode(tokens, skip_special_tokens=True)
    assert result.stdout == printable(reply.replace("\r", "")) + "\n"
    assert result.stdout != CliRunner().invoke(app, command).stdout
    assert "--frames needs --video" in str(
        CliRunner().invoke(app, [*command, *media[4:]]).exception
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "options"), [("qwen", {}), ("vila", {"vision": "w8a8"})])
def test_a_gpu_calibrates_on_pictures_and_runs_the_result(model, options, request, album, tmp_path):
    source = request.getfixturevalue(model)
    quantize(source, tmp_path / "gpu", calib=album, device="cuda", **options)
    quantize(source, tmp_path / "rtn", effort="rtn")
    found = divergence(source, tmp_path / "gpu", torch.device("cuda"))
    assert found < 0.8 * divergence(source, tmp_path / "rtn")
