import hashlib
import itertools
import logging
import random
import string
import subprocess
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from saliq.calibration import Calibration
from saliq.core.errors import CalibrationError


def letters(length, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def test_long_texts_are_cut_and_not_dropped(run, texts):
    data = [letters(600, seed) for seed in range(8)]
    assert texts(data, samples=8) == sorted(text[:512] for text in data)
    assert run(data, samples=8).notes == ["Cut 8 samples longer than 512 tokens."]


def test_later_pieces_fill_remaining_rows(texts):
    data = [letters(600, seed) for seed in range(8)]
    assert texts(data, samples=128) == sorted([t[:512] for t in data] + [t[512:] for t in data])


def test_one_short_text_is_used_and_counted_aloud(run):
    calibration = run([letters(20)])
    assert calibration.tokens == 20
    assert calibration.origin == "1 text"
    assert "20 tokens in 1 row" in calibration.notes[0]
    assert "very few" in calibration.notes[0]


@pytest.mark.parametrize("data", [[], ["", "  ", "\n\t"], [[]], [{"text": " "}], "", iter([]), {}])
def test_blank_input_is_refused(run, data):
    with pytest.raises(CalibrationError, match="empty or blank"):
        run(data)


def test_rows_of_unequal_length_give_the_same_in_both_orders(run):
    data = [[5] * 423, [6] * 36]
    forward, backward = run(data), run(data[::-1])
    assert forward == backward
    assert sorted(forward.rows) == data
    assert forward.tokens == 459


def test_more_texts_than_rows_are_cut_and_joined(run, tokenizer):
    data = [letters(30 + 7 * seed, seed) for seed in range(40)]
    calibration = run(data, samples=8, seq_len=64)
    assert list(map(len, calibration.rows)) == [64] * 8
    stream = "".join(map(tokenizer.decode, calibration.rows))
    drawn = sorted((text[:64] for text in data if text[:64] in stream), key=stream.index)
    assert len(drawn) >= 7
    assert stream.replace("\n", "").startswith("".join(drawn))


def test_joined_texts_are_set_apart_by_a_blank_line(texts):
    assert texts(["one", "two"], samples=1) in (["one\n\ntwo"], ["two\n\none"])


def test_the_seed_alone_decides_the_draw(run):
    data = [letters(100, seed) for seed in range(50)]
    first = run(data, samples=4, seq_len=64)
    assert run(data[::-1], samples=4, seq_len=64) == first
    assert run(data, samples=4, seq_len=64, seed=1).rows != first.rows


def test_token_ids_are_never_joined(run):
    rows = run([[token] * 3 for token in range(3, 40)], samples=5).rows
    assert [(len(row), len(set(row))) for row in rows] == [(3, 1)] * 5


def test_a_book_fills_every_row_and_is_tokenized_only_in_part(run, tokenizer, monkeypatch, caplog):
    book, lengths, encode = letters(1_000_000), [], tokenizer.encode

    def measured(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", measured)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    calibration = run(book, samples=10, seq_len=100)
    assert "".join(map(tokenizer.decode, calibration.rows)) == book[:1000]
    assert max(lengths) < 20_000
    assert not caplog.records


def test_pieces_match_tokenizing_the_whole_text(run):
    text = " ".join(letters(3 + seed % 40, seed % 17) for seed in range(2000))
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.train_from_iterator([text], trainers.BpeTrainer(vocab_size=250, show_progress=False))
    rows = run([text], PreTrainedTokenizerFast(tokenizer_object=core), samples=9999, seq_len=7).rows
    assert list(itertools.chain(*rows)) == core.encode(text).ids


def test_every_row_of_text_has_one_start_token(run, texts, make_tokenizer):
    tokenizer = make_tokenizer(start=True)
    assert texts(["abcde", "<s>xy"], tokenizer, seq_len=4) == ["<s>abc", "<s>de", "<s>xy"]
    joined = run([letters(9, seed) for seed in range(30)], tokenizer, samples=4, seq_len=32).rows
    assert [(row[0], row.count(1), len(row)) for row in joined] == [(1, 1, 32)] * 4


def test_rows_of_one_token_hold_text(texts, make_tokenizer):
    assert texts(["ab"], make_tokenizer(start=True), seq_len=1) == ["a", "b"]


@pytest.mark.parametrize(
    "data",
    [
        [(3, 4), (5, 6)],
        torch.tensor([[3, 4], [5, 6]]),
        np.array([[3, 4], [5, 6]], dtype=np.uint16),
        [torch.tensor([[3, 4]]), np.array([5, 6])],
        [list(np.array([3, 4])), list(torch.tensor([5, 6]))],
        {"input_ids": torch.tensor([[3, 4], [5, 6]])},
        [{"input_ids": [3, 4]}, {"Input_IDs": torch.tensor([[5, 6]])}],
        torch.utils.data.DataLoader(torch.tensor([[3, 4], [5, 6]]), batch_size=2),
    ],
)
def test_token_ids_in_any_container(run, data):
    calibration = run(data, None)
    assert sorted(calibration.rows) == [[3, 4], [5, 6]]
    assert calibration.origin == "2 token-id rows"


@pytest.mark.parametrize("data", [[3, 4], torch.tensor([3, 4]), {"input_ids": np.array([3, 4])}])
def test_a_flat_list_of_ids_is_one_row(run, data):
    assert run(data, None).rows == [[3, 4]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_counted(texts, tokenizer, side):
    batch = tokenizer(["one", "three"], padding=True, padding_side=side, return_tensors="pt")
    assert texts(batch) == texts([batch]) == texts(batch["input_ids"]) == ["one", "three"]


def test_a_lone_end_token_is_not_padding(run, tokenizer):
    tokenizer.pad_token = "</s>"
    assert sorted(run([[5, 6, 7, 2], [5, 2, 2, 2]]).rows) == [[5], [5, 6, 7, 2]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[3, 4], [3, 259]], "row 2 holds token id 259, outside the model's vocabulary of 259"),
        ([[-100, 4]], "token id -100"),
        ([[1.5, 2.0]], "must be integers"),
        ([{"input_ids": [3, 4], "attention_mask": [1]}], "differ in shape"),
        ([[0, 0, 0]], "only padding"),
        ([object()], "record 1: expected text, token ids or a conversation, but found object"),
        (b"some text", "bytes"),
        (7, "found int"),
    ],
)
def test_bad_samples_are_refused(run, data, message):
    with pytest.raises(CalibrationError, match=message):
        run(data, samples=1)


@pytest.mark.parametrize("data", [None, ["text"], [[{"role": "user", "content": "Hi"}]]])
def test_text_needs_a_tokenizer(run, data):
    with pytest.raises(CalibrationError, match=r"needs a tokenizer.*token ids"):
        run(data, None)


def test_a_tokenizer_of_another_model_is_refused(run):
    with pytest.raises(CalibrationError, match=r"tokenizer gives id \d+, outside .* of 50"):
        run(None, vocab_size=50)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [({"samples": -1}, "--samples"), ({"seq_len": 0}, "--seq-len"), ({"column": "a"}, "--calib")],
)
def test_impossible_settings_are_named(run, settings, flag):
    with pytest.raises(CalibrationError, match=flag):
        run(None, **settings)


def test_unused_data_is_held_out(run):
    data = [[token] * 300 for token in range(3, 13)]
    calibration = run(data, None, samples=4)
    assert list(calibration.held_out) == ["calibration"]
    held_out = calibration.held_out["calibration"]
    assert list(map(len, held_out)) == [256, 256]
    assert len({row[0] for row in held_out + calibration.rows}) == 6


def test_a_repeat_of_calibration_text_is_not_held_out(run):
    assert "calibration" not in run([letters(30)] * 100, samples=2, seq_len=64).held_out


def test_random_tokens_are_the_last_resort(run):
    held_out = run([[3, 4]], None, vocab_size=10).held_out
    assert held_out == run(None, None, vocab_size=10, samples=0).held_out
    assert list(map(len, held_out["random tokens"])) == [128, 128]
    assert set(itertools.chain(*held_out["random tokens"])) == set(range(10))


def test_an_endless_generator_is_read_in_part(run):
    calibration = run(f"text {number}" for number in itertools.count())
    assert calibration.origin == "100,000 texts"
    assert calibration.notes[0] == (
        "Only the first 100,000 records of the calibration data were read."
    )
    with pytest.raises(CalibrationError, match="blank"):
        run(itertools.repeat(""))


def test_the_fingerprint_covers_ids_and_boundaries():
    def fingerprint(rows):
        return Calibration(rows, {}, "", []).fingerprint

    assert fingerprint([[7]]) == hashlib.sha256(b"\1\0\0\0\7\0\0\0").hexdigest()
    assert fingerprint([[1, 2], [3]]) != fingerprint([[1], [2, 3]])


@pytest.mark.slow
def test_importing_the_package_is_light():
    heavy = {"torch", "transformers", "pyarrow", "datasets"}
    program = f"import sys, saliq.calibration; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
