"""VILA's way from pictures to logits, against a plain restatement of its source."""

import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from pictures import picture
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_vila import TILE, UNTILED, projector_shapes, save_tiny_vila
from torch.nn import functional

from saliq.checkpoint.vila import find_vila
from saliq.core.errors import ModelError
from saliq.engine.prompt import Prompter
from saliq.runtime.loading import SavedModel
from saliq.vision.videos import Video
from saliq.vision.vila.maxima import media_maxima
from saliq.vision.vila.tiles import closest_grid

CPU = torch.device("cpu")
FRAMES = [picture(seed) for seed in range(4)]


class Reference:
    """Loops where the product reshapes, and transformers' own loading of the tower."""

    def __init__(self, folder, family="Siglip"):
        self.tower = getattr(transformers, f"{family}VisionModel").from_pretrained(
            folder / "vision_tower", dtype=torch.float32
        )
        self.processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(
            folder / "vision_tower"
        )
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "mm_projector" / "model.safetensors")
        self.weights = {name: tensor.float() for name, tensor in stored.items()}
        self.model = SavedModel(folder).load(torch.float32, CPU)
        self.prompter = Prompter(folder)

    def grid(self, tile):
        pixels = self.processor(tile, return_tensors="pt")["pixel_values"]
        return (
            self.tower(pixels, output_hidden_states=True).hidden_states[-2][0, -25:].view(5, 5, -1)
        )

    def project(self, grid):
        kind = self.config["mm_projector_cfg"]["mm_projector_type"]
        fold = 3 if "3x3" in kind else 2 if "downsample" in kind else 1
        side, width = math.ceil(len(grid) / fold), grid.shape[-1]
        x = torch.zeros(side, side, fold * fold * width)
        for row, column in itertools.product(range(len(grid)), repeat=2):
            start = (row % fold * fold + column % fold) * width
            x[row // fold, column // fold, start : start + width] = grid[row, column]
        *_, last = [None, *(shapes := projector_shapes(kind, width))]
        for position, shape in shapes.items():
            name = "layers" if position is None else f"layers.{position}"
            weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
            if len(shape) == 1:
                x = functional.layer_norm(x, shape, weight, bias)
            else:
                x = (
                    x @ weight.T + bias
                    if position == last
                    else functional.gelu(x @ weight.T + bias)
                )
        return x

    def text(self, text):
        ids = torch.tensor(self.prompter.tokenizer.encode(text))
        return self.model.llm.model.embed_tokens(ids)

    def framed(self, grid):
        return torch.cat([grid.flatten(0, 1), self.text("\n")])

    def check(self, media, pieces):
        embedded = torch.cat([self.text("[user] "), *pieces, self.text("Hi\n[assistant] ")])
        prompt = self.prompter.encode_turn([*media, "Hi"], None, False)
        torch.testing.assert_close(
            self.model(**prompt.inputs(self.model)).logits,
            self.model.llm(inputs_embeds=embedded[None]).logits,
            atol=1e-4,
            rtol=0,
        )


def mosaic(rows, columns, piece):
    return torch.cat([torch.cat([piece(r, c) for c in range(columns)], 1) for r in range(rows)])


def tile_of(image, rows, columns, row, column):
    whole = np.asarray(image.resize((columns * TILE, rows * TILE)))
    return Image.fromarray(whole[row * TILE :][:TILE, column * TILE :][:, :TILE])


def squeezed(image):
    return image.resize((TILE, TILE))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "projector",
    [
        "identity",
        "linear",
        "mlp2x_gelu",
        "mlp_downsample",
        "mlp_downsample_2x2_fix",
        "mlp_downsample_3x3_fix",
        "mlp_downsample_3x3_s2",
        "mlp_downsample_3x3_s2_new",
    ],
)
def test_every_projector(tmp_path, projector):
    width = 64 if projector == "identity" else 24
    it = Reference(save_tiny_vila(tmp_path, projector=projector, tower_width=width, **UNTILED))
    it.check(FRAMES[:2], [it.framed(it.project(it.grid(squeezed(f)))) for f in FRAMES[:2]])


def test_a_clip_tower_drops_its_class_token_and_sees_a_padded_square(tmp_path):
    config = UNTILED | {"image_aspect_ratio": "pad", "mm_vision_select_feature": "patch"}
    it = Reference(save_tiny_vila(tmp_path, tower="CLIP", **config), "CLIP")
    square = Image.new("RGB", (60, 60), (122, 116, 104))
    square.paste(picture(), (0, 8))
    it.check([picture()], [it.framed(it.project(it.grid(square)))])


@pytest.mark.parametrize(("output_scale", "rows", "columns"), [(-1, 3, 4), (0, 1, 1), (1, 2, 2)])
def test_dynamic_s2(tmp_path, output_scale, rows, columns):
    it = Reference(save_tiny_vila(tmp_path, s2_resize_output_to_scale_idx=output_scale))

    def scale(*grid):
        whole = mosaic(*grid, lambda r, c: it.grid(tile_of(picture(), *grid, r, c)))
        size = (5 * rows, 5 * columns)
        return functional.adaptive_avg_pool2d(whole.permute(2, 0, 1), size).permute(1, 2, 0)

    joined = torch.cat([scale(1, 1), scale(2, 2), scale(3, 4)], dim=-1)
    projected = mosaic(rows, columns, lambda r, c: it.project(joined[5 * r :, 5 * c :][:5, :5]))
    it.check([picture()], [it.framed(projected)])


def test_dynamic_tiles_end_with_a_thumbnail(tmp_path):
    it = Reference(save_tiny_vila(tmp_path, image_aspect_ratio="dynamic", dynamic_s2=False))
    image = picture(size=(40, 20))
    tiles = [tile_of(image, 1, 2, 0, 0), tile_of(image, 1, 2, 0, 1), squeezed(image)]
    it.check(
        [image], [p for t in tiles for p in (it.framed(it.project(it.grid(t))), it.text("\n"))]
    )


@pytest.mark.parametrize(
    ("size", "least", "grid"),
    [
        ((1920, 1080), 1, (2, 4)),
        ((1920, 1080), 9, (3, 4)),
        ((400, 400), 1, (1, 1)),
        ((900, 900), 1, (2, 2)),
    ],
)
def test_the_grid_follows_shape_and_size(size, least, grid):
    assert closest_grid(Image.new("1", size), 448, least, 12) == grid


def test_video_is_pooled_over_time_and_space(tmp_path):
    encoder = {
        "_target_": "TSPVideoEncoder",
        "pool_sizes": [[2, 1, 1], [3, 3, 1]],
        "sep_tokens": "|",
    }
    it = Reference(save_tiny_vila(tmp_path, video_encoder=json.dumps(encoder)))
    a, b, c, d = (it.project(it.grid(frame).repeat(1, 1, 3)) for frame in FRAMES)
    pairs = [it.framed((a + b) / 2), it.framed((c + d) / 2)]
    triples = [it.framed(mean.mean(0, keepdim=True)) for mean in ((a + b + c) / 3, d)]
    it.check([Video(FRAMES, [0, 1, 2, 3], 4, 1.0)], [*pairs, it.text("|"), *triples, it.text("|")])


def test_generating_goes_on_from_the_picture(vila):
    model = SavedModel(vila).load(torch.float32, CPU)
    inputs = Prompter(vila).encode_turn([picture(), "Hi"], None, False).inputs(model)
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 3}
    result = model.generate(**inputs, max_new_tokens=3, **options)
    mask = functional.pad(inputs["mm_token_type_ids"], (0, 3))
    whole = {"input_ids": result.sequences, "attention_mask": None, "mm_token_type_ids": mask}
    expected = model(**inputs | whole).logits[0, -4:-1]
    torch.testing.assert_close(torch.cat(result.logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("token", "ending"),
    [
        (None, "questions. USER: Hi ASSISTANT:"),
        (
            "<|im_start|>",
            "questions.<|im_end|><|im_start|>user\nHi<|im_end|><|im_start|>assistant\n",
        ),
        ("<|eot_id|>", "\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"),
    ],
)
def test_vila_15_has_no_template_of_its_own(vila, tmp_path, token, ending):
    folder = shutil.copytree(vila, tmp_path / "a")
    (folder / "llm" / "chat_template.jinja").unlink()
    stored = folder / "llm" / "tokenizer.json"
    stored.write_text(stored.read_text().replace("<unused0>", token or "<unused0>"))
    prompter = Prompter(folder)
    assert prompter.tokenizer.decode(prompter.encode_turn(["Hi"], None, False).ids).endswith(ending)
    ends = SavedModel(folder).load(None, CPU).generation_config.eos_token_id
    assert ends == ([0, 257] if token == "<|eot_id|>" else [0])


def test_maxima_have_llm_awqs_names(vila, album):
    maxima = media_maxima(find_vila(vila), sorted(album.iterdir())[:2], CPU)
    assert len(maxima) == 3 * 6
    assert maxima["vision_tower.vision_model.encoder.layers.2.mlp.fc1"].argmax() == 3


def edited(vila, tmp_path, name="config.json", **changes):
    folder = shutil.copytree(vila, tmp_path / "edited")
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"s2_scales": "448,896"}, "tower's 20 pixels"),
        ({"mm_vision_select_layer": -9}, "from -4 to 3"),
        ({"mm_vision_select_feature": "patch"}, "24 features"),
        ({"max_tiles": 10**9}, "max_tiles must be"),
        ({"max_tiles": 4}, "less than the 9 tiles"),
        ({"video_encoder": {"pool_sizes": [[1, 2, 2]]}}, "do not divide"),
        ({"video_encoder": "{"}, "is not valid"),
        (UNTILED, r"layers\.1\.weight .* \[288\].* \[96\]"),
    ],
)
def test_an_impossible_configuration_gets_its_cause(vila, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        SavedModel(edited(vila, tmp_path, **changes)).load(None, CPU)


def test_a_missing_tensor_is_never_made_up(vila, tmp_path):
    path = edited(vila, tmp_path) / "vision_tower" / "model.safetensors"
    tensors = {k: v.clone() for k, v in load_file(path).items() if "1.mlp.fc2.bias" not in k}
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.fc2\.bias is missing"):
        SavedModel(path.parent.parent).load(None, CPU)


def test_another_kind_of_tower_leaves_text(vila, tmp_path):
    folder = edited(vila, tmp_path, "vision_tower/config.json", model_type="intern_vit_6b")
    assert isinstance(SavedModel(folder).load(None, CPU), transformers.Qwen2ForCausalLM)
    assert Prompter(folder).encode_turn(["Hi"], None, False).ids
    with pytest.raises(ModelError, match="Only SigLIP and CLIP"):
        Prompter(folder).encode_turn([picture(), "Hi"], None, False)
