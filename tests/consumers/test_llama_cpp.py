"""GGUF files in llama.cpp's own programs."""

import json
import re
from pathlib import Path
from typing import get_args

import gguf
import numpy as np
import pytest
import torch
import transformers
from consumers.engines import run
from conversion.samples import quantized
from conversion.test_gguf import CARD, with_added_tokens
from gguf_models import MODELS, WIDE, quantize_mix, save_model
from runtime.checkpoints import save_packed
from tiny import END, save_tiny, tiny_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import saliq
from saliq.conversion.llama_cpp.splitters import SPLITTERS
from saliq.runtime.loading import SavedModel
from saliq.schemes import MixName

pytestmark = pytest.mark.consumers

CORPUS = Path(saliq.__file__).parent / "calibration/corpus"
PROSE = (CORPUS / "prose.toml").read_text("utf-8")[2000:20000]
AWKWARD = "It's 12345 o'clock,  naïve  CamelCase!\n\n\tx = a/b # 你好 🙂   7 DON'T"


def llama(program, file, *arguments):
    return run("llama.cpp", f"llama-{program}", "-m", file, *arguments)


def perplexity(file, scratch, length, windows, *more):
    (scratch / "text.txt").write_text(PROSE, "utf-8")
    sizes = ("-c", length, "-b", length, "--chunks", windows, "-t", 2, "--no-warmup", "--no-escape")
    # Its log is written by a thread, which on a busy machine may not get the last line out.
    for _ in range(5):
        done = llama("perplexity", file, "-f", scratch / "text.txt", *sizes, *more)
        said = done.stdout + done.stderr
        if found := re.search(rf"(?:Final estimate: PPL = |\[{windows}\])(\d+\.\d{{4}})", said):
            return float(found[1])
    pytest.fail(said)


@torch.no_grad()
def our_predictions(folder, length, windows):
    """As llama.cpp scores a text: the second half of each window."""
    tokens = SavedModel(folder).tokenizer()(PROSE)["input_ids"]
    ids = torch.tensor(tokens[: length * windows]).view(windows, length)
    logits = saliq.load(folder, "float32", "cpu")(ids).logits[:, length // 2 : -1]
    return logits.log_softmax(-1).flatten(0, 1), ids[:, length // 2 + 1 :].flatten()


def saved_predictions(file, length, vocabulary):
    """One window's log-probabilities: for each token a step, a minimum, and 16-bit levels."""
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("levels", "<u2", vocabulary)])
    rows = np.fromfile(file, row, offset=20 + 4 * length)
    return torch.tensor(rows["least"][:, None] + rows["step"][:, None] * rows["levels"])


@pytest.fixture(scope="module")
def real_file(tmp_path_factory, real_result):
    saliq.convert(real_result, file := tmp_path_factory.mktemp("gguf") / "real.gguf", "gguf")
    return file


def test_a_real_model_answers_through_its_chat_template(real_file):
    question = ("-p", "What is the capital of France?", "--jinja", "-cnv", "--single-turn")
    done = llama("completion", real_file, *question, "-n", 24, "-c", 256, "--temp", 0, "-t", 2)
    assert "named SmolLM" in done.stdout  # The template's own system prompt.
    assert re.search(r"assistant\s+The capital of France is Paris\.", done.stdout)


def test_perplexity_is_within_one_percent_of_ours(tmp_path, real_result, real_file):
    predictions, targets = our_predictions(real_result, 256, 6)
    ours = torch.nn.functional.nll_loss(predictions, targets).exp().item()
    theirs = perplexity(real_file, tmp_path, 256, 6)
    print(f"Perplexity: {ours:.3f} in saliq, {theirs:.3f} in llama.cpp")
    assert theirs == pytest.approx(ours, rel=0.01)


def assert_same_predictions(file, model, scratch):
    perplexity(file, scratch, 256, 1, "--save-all-logits", scratch / "logits")
    ours, _ = our_predictions(model, 256, 1)
    theirs = saved_predictions(scratch / "logits", 256, ours.shape[1])
    divergence = (ours.exp() * (ours - theirs)).sum(1)
    # The median, since rounded activations now and then pick another expert.
    assert divergence.median() < 0.002


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("llama", {"symmetric": True, "skip": "layers.0.*.q_proj"}),
        ("llama 3", {"bits": 3, "head_bits": 8}),
        ("llama 3", {"bits": 5, "head_bits": 6}),
    ],
)
def test_each_family_predicts_what_we_do(tmp_path, name, options):
    source = save_model(tmp_path / "float", name)
    saliq.convert(quantized(tmp_path / "awq", source, **options), tmp_path / "x.gguf", "gguf")
    assert_same_predictions(tmp_path / "x.gguf", tmp_path / "awq", tmp_path)


@pytest.mark.parametrize(
    ("name", "mix"),
    [*(("llama", mix) for mix in get_args(MixName)), ("gemma2", "q3_k_m"), ("granitemoe", "q2_k")],
)
def test_each_mix_predicts_what_we_do(tmp_path, name, mix):
    source = save_model(tmp_path / "float", name, **WIDE, initializer_range=0.05)
    _, file = quantize_mix(source, tmp_path / "out", mix)
    assert_same_predictions(file, tmp_path / "out", tmp_path)


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def requantized(file, out, *arguments):
    *options, kind = arguments
    run("llama.cpp", "llama-quantize", "--allow-requantize", *options, file, out, kind, 1)
    return out


@pytest.mark.parametrize(
    "settings",
    [WIDE | {"num_key_value_heads": 1}, {"hidden_size": 256, "tie_word_embeddings": True}],
    ids=["wide", "narrow and tied"],
)
def test_a_fixed_mix_has_the_types_of_llama_quantize(tmp_path, settings):
    source = save_tiny(tmp_path / "float", num_hidden_layers=16, **settings)
    for mix in get_args(MixName):
        _, file = quantize_mix(source, tmp_path / mix, mix, effort="rtn")
        theirs = types_in(requantized(file, tmp_path / "theirs.gguf", mix))
        if mix == "iq4_xs":  # With an importance matrix, it leaves these as the rest.
            first = [f"blk.{block}.ffn_down.weight" for block in range(2)]
            theirs |= dict.fromkeys(first, theirs["blk.2.ffn_down.weight"])
        assert types_in(file) == theirs


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q2_K", "Q5_K_S", "IQ3_S", "TQ2_0"])
def test_we_predict_what_it_does_with_its_own_files(tmp_path, kind):
    source = save_model(tmp_path / "float", "qwen2", **WIDE, initializer_range=0.05)
    _, file = quantize_mix(source, tmp_path / "out", "q6_k", effort="rtn")
    whole = requantized(file, tmp_path / "whole.gguf", kind)
    run("llama.cpp", "llama-gguf-split", "--split-max-tensors", 10, whole, tmp_path / "part")
    assert_same_predictions(whole, next(tmp_path.glob("part-00002-*")), tmp_path)


@pytest.mark.parametrize("stream", [False, True])
def test_a_float_file_serves_as_the_original(tmp_path, stream):
    source = save_model(tmp_path / "float", "mixtral")
    _, file = quantize_mix(source, tmp_path / "out", effort="rtn")
    floats = requantized(file, tmp_path / "floats.gguf", "F32")
    assert saliq.evaluate(file, floats, windows=1, length=32, stream=stream).kl < 1e-6


def trained(pre_tokenizer, alphabet, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([PROSE, *[AWKWARD] * 20], trainer)
    return tokenizer


def byte_level_tokenizer(splits):
    steps = [
        pre_tokenizers.Digits(True) if s == "digits" else pre_tokenizers.Split(Regex(s), "isolated")
        for s in splits
        if s != "gpt-2"
    ]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="gpt-2" in splits))
    # Trained on unsplit lines, it has merges that only the right split keeps from applying.
    lines = [
        pre_tokenizers.Split("\n", "merged_with_next"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer = trained(pre_tokenizers.Sequence(lines), pre_tokenizers.ByteLevel.alphabet(), 900)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def sentencepiece_tokenizer():
    model = json.loads(trained(pre_tokenizers.Metaspace(), [], 600).to_str())["model"]
    learned = [token for token in model["vocab"] if "🙂" not in token]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    merges = [tuple(pair) for pair in model["merges"] if "🙂" not in "".join(pair)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


@pytest.mark.parametrize(
    "splits", [*SPLITTERS, None], ids=[*(n[0] for n in SPLITTERS.values()), "sentencepiece"]
)
def test_each_tokenizer_splits_as_ours_does(tmp_path, splits):
    save_packed(folder := tmp_path / "awq", tiny_model(vocab_size=1024))
    tokenizer = byte_level_tokenizer(splits) if splits else sentencepiece_tokenizer()
    tokenizer.save_pretrained(folder)
    saliq.convert(folder, tmp_path / "x.gguf", "gguf")
    text = AWKWARD + PROSE[:2000]
    (tmp_path / "text.txt").write_text(text, "utf-8")
    done = llama(
        "tokenize", tmp_path / "x.gguf", "-f", tmp_path / "text.txt", "--ids", "--no-escape"
    )
    assert json.loads(done.stdout) == (ids := tokenizer(text)["input_ids"])
    read_back = SavedModel(tmp_path / "x.gguf").tokenizer()
    assert read_back(text)["input_ids"] == ids
    assert read_back.decode(ids, skip_special_tokens=True) == text


def test_metadata_and_added_tokens_are_read(tmp_path):
    tokenizer = with_added_tokens(folder := tmp_path / "Otter-Chat")
    (folder / "README.md").write_text(CARD)
    (folder / "generation_config.json").write_text('{"temperature": 0.25, "top_k": 7}')
    saliq.convert(folder, file := tmp_path / "x.gguf", "gguf")
    text = "a<|fim|><think>"
    done = llama("tokenize", file, "-p", text, "--ids")
    assert json.loads(done.stdout) == tokenizer(text)["input_ids"]
    # Asked to take a prompt as plain text, it spells a control token out.
    done = llama("tokenize", file, "-p", text, "--ids", "--no-parse-special")
    assert len(json.loads(done.stdout)) == len("a<|fim|>") + 1
    asked = ("-p", "a", "-n", 2, "-c", 256, "-t", 1, "-no-cnv", "-v")
    sampling = r"top_k = 7, .* temp = 0\.250"
    logs = (llama("completion", file, *asked).stderr for _ in range(5))  # as in `perplexity`
    log = next((log for log in logs if re.search(sampling, log)), "")
    assert re.search(r"general\.name\s+(str\s+)?= Otter Chat", log)
