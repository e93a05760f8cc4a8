import pytest
import torch
import transformers
from runtime.checkpoints import limit_memory, read_tensors, save_packed, write_tensors
from tiny import save_tiny, tiny_model, tiny_tokenizer
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_pre_hook

from saliq.core.errors import CalibrationError, ModelError, SettingsError
from saliq.evaluation import evaluate
from saliq.hf.logits import logits_in_parts, positions_at_once

TEXT = " ".join(str(number**3) for number in range(200))[:1000]


@pytest.fixture
def pair(tmp_path):
    """The two folders, and the dense forms of what they hold."""
    folders = tmp_path / "quantized", save_tiny(tmp_path / "original")
    return folders, (save_packed(folders[0]), tiny_model())


@pytest.fixture
def text(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text(TEXT)
    return file


@pytest.fixture
def nothing_loads(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")


@torch.no_grad()
def assert_scores(result, models, texts, tolerance=1e-4):
    ids = torch.tensor([tiny_tokenizer().encode(text) for text in texts])
    actual, expected = (m(ids).logits[:, :-1].flatten(0, 1).log_softmax(-1) for m in models)
    targets = ids[:, 1:].flatten()
    wanted = {
        "tokens": len(targets),
        "perplexity": functional.nll_loss(actual, targets).exp(),
        "original_perplexity": functional.nll_loss(expected, targets).exp(),
        "kl": functional.kl_div(actual, expected, log_target=True, reduction="batchmean"),
        "top1": (actual.argmax(-1) == expected.argmax(-1)).float().mean(),
    }
    for name, value in wanted.items():
        assert getattr(result, name) == pytest.approx(float(value), rel=tolerance), name


@pytest.mark.parametrize(
    ("windows", "length", "starts", "used_length"),
    [(3, 100, [0, 300, 600], 100), (12, 300, [0, 300, 600], 300), (12, 1024, [0], 512)],
)
def test_scores_on_evenly_spaced_windows(pair, text, windows, length, starts, used_length):
    folders, models = pair
    result = evaluate(*folders, text=text, windows=windows, length=length, device="cpu")
    assert_scores(result, models, [TEXT[start : start + used_length] for start in starts])
    assert (result.windows, result.length, result.by_kind) == (len(starts), used_length, {})
    assert result.dtype == "float32"


def test_scores_are_free_of_the_cpu_kernels_8_bit_activations(tmp_path, text):
    wide = tiny_model(hidden_size=512, num_hidden_layers=1)
    dense = save_tiny(tmp_path / "dense", model=save_packed(tmp_path / "packed", wide))
    result = evaluate(tmp_path / "packed", dense, text=text, windows=1, length=32, device="cpu")
    assert result.kl < 1e-6


def test_a_text_shorter_than_a_window(pair, text):
    folders, models = pair
    text.write_text("Short.\r\nVery.", "utf-16", newline="")
    assert_scores(evaluate(*folders, text=text, device="cpu"), models, ["Short.\nVery."])


def test_scores_do_not_depend_on_how_logits_are_split(tmp_path, text):
    sizes = {"vocab_size": 36_000, "num_hidden_layers": 1}
    assert positions_at_once(sizes["vocab_size"]) < 500
    folders = tmp_path / "quantized", save_tiny(tmp_path / "original", **sizes)
    models = save_packed(folders[0], tiny_model(**sizes)), tiny_model(**sizes)
    result = evaluate(*folders, text=text, windows=1, length=500, device="cpu")
    assert_scores(result, models, [TEXT[:500]])


@torch.no_grad()
def test_the_head_sees_few_positions_and_its_logits_are_still_capped():
    model = tiny_model("gemma2", head_dim=16, final_logit_softcapping=0.5)
    ids = torch.arange(1, 24)
    expected = model(ids[None]).logits[0]
    seen = []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[1]))
    torch.testing.assert_close(torch.cat(list(logits_in_parts(model, ids, 10))), expected)
    assert seen == [10, 10, 3]


def test_embedded_documents_are_scored_by_kind(pair):
    result = evaluate(*pair[0], windows=1, length=32, device="cpu")
    assert list(result.by_kind) == ["prose", "code", "mathematics", "dialogue", "multilingual"]
    assert [score.tokens for score in result.by_kind.values()] == [31] * 5
    assert result.kl == pytest.approx(sum(score.kl for score in result.by_kind.values()) / 5)
    assert result.kl > 0


def test_a_model_agrees_with_itself(pair, text):
    original = pair[0][1]
    result = evaluate(original, original, text=text, windows=1, length=32, device="cpu")
    assert (result.kl, result.top1, result.perplexity) == (0, 1, result.original_perplexity)


def test_models_too_large_for_float32_keep_their_dtype(tmp_path, text, monkeypatch):
    folder = save_tiny(tmp_path / "model", dtype=torch.bfloat16)
    settings = {"text": text, "windows": 1, "length": 8, "device": "cpu"}
    assert evaluate(folder, folder, **settings).dtype == "float32"
    size = sum(tensor.nbytes for tensor in read_tensors(folder).values())
    limit_memory(monkeypatch, int(4.3 * size))
    result = evaluate(folder, folder, **settings)
    assert (result.dtype, result.streamed) == ("bfloat16", False)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral"])
def test_a_streamed_original_predicts_the_same(tmp_path, text, family):
    sizes = {"gemma2": {"head_dim": 16, "final_logit_softcapping": 0.5}}.get(family, {})
    folder = save_tiny(tmp_path / "model", family, dtype=torch.bfloat16, **sizes)
    text.write_text(TEXT * 17)  # One window more than the 16,384 tokens that are streamed at once.
    result = evaluate(folder, folder, text=text, windows=129, length=128, device="cpu", stream=True)
    assert (result.streamed, result.tokens, result.top1) == (True, 129 * 127, 1)
    assert result.kl < 1e-6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def test_models_that_do_not_fit_are_streamed_and_offloaded(pair, text, monkeypatch, device):
    folders, models = pair
    limit_memory(monkeypatch, 430_000)
    ran, in_memory = {}, []

    def watch(module, inputs):
        """Notes which blocks of the original hold weights, whenever one of them reads a window."""
        if isinstance(module, transformers.LlamaModel):
            is_dense = type(module.layers[0].mlp.up_proj) is torch.nn.Linear
            ran.setdefault("original" if is_dense else "quantized", set()).add(module)
        for original in ran.get("original", ()):
            if any(module is layer.mlp for layer in original.layers) and inputs[0].shape[1] >= 99:
                in_memory.append(
                    [not layer.mlp.up_proj.weight.is_meta for layer in original.layers]
                )

    with register_module_forward_pre_hook(watch):
        result = evaluate(*folders, text=text, windows=2, length=100, device=device)
    assert_scores(result, models, [TEXT[:100], TEXT[500:600]], 1e-4 if device == "cpu" else 0.03)
    assert result.streamed
    assert in_memory == [[True, False]] * 2 + [[False, True]] * 2
    [quantized] = ran["quantized"]
    assert any(getattr(module, "offloaded", False) for module in quantized.modules())


@pytest.mark.parametrize("content", ["", " \n\n", "a"])
def test_an_empty_text_is_refused_early(pair, text, content, nothing_loads):
    text.write_text(content)
    with pytest.raises(CalibrationError, match="empty or too short"):
        evaluate(*pair[0], text=text)


def test_another_vocabulary_is_refused_early(pair, tmp_path, nothing_loads):
    quantized, original = pair[0]
    with pytest.raises(ModelError, match=r"different vocabularies \(272 and 264"):
        evaluate(quantized, save_tiny(tmp_path / "wider", vocab_size=272))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(original)
    with pytest.raises(ModelError, match="tokenizers disagree"):
        evaluate(quantized, original)


def test_a_tokenizer_larger_than_its_model_is_refused_early(tmp_path, text, nothing_loads):
    folder = save_tiny(tmp_path / "model", vocab_size=16)
    with pytest.raises(ModelError, match="has only 16 tokens"):
        evaluate(folder, folder, text=text)


def test_a_classifier_is_refused_early(tmp_path, nothing_loads):
    save_tiny(tmp_path, auto=transformers.AutoModelForSequenceClassification)
    with pytest.raises(ModelError, match="does not predict text"):
        evaluate(tmp_path, tmp_path)


@pytest.mark.parametrize("settings", [{"windows": 0}, {"length": 1}])
def test_impossible_settings(tmp_path, settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        evaluate(tmp_path, tmp_path, **settings)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [({}, "model.norm.weight is missing"), ({"model.norm.weight": torch.ones(64) / 0}, "finite")],
)
def test_a_damaged_original_gets_no_score(pair, text, replacement, message):
    quantized, original = pair[0]
    tensors = read_tensors(original)
    del tensors["model.norm.weight"]
    write_tensors(original, tensors | replacement)
    with pytest.raises(ModelError, match=message):
        evaluate(quantized, original, text=text, windows=1, length=8)


@pytest.mark.gpu
def test_on_a_gpu(pair, text):
    folders, models = pair
    result = evaluate(*folders, text=text, windows=1, length=500)
    assert result.device.startswith("cuda")
    assert_scores(result, models, [TEXT[:500]], tolerance=0.03)
