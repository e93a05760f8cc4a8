"""A long text is tokenized in pieces, to the tokens that it has as a whole."""

import gzip
import random
import tracemalloc

import pytest
import transformers
from tiny import END, tiny_tokenizer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from saliq.calibration import read_text
from saliq.core.errors import CalibrationError
from saliq.evaluation import long_texts
from saliq.evaluation.windows import text_windows

PARTS = [
    *["the", "river's", "mill", "café", "1234567", "日本語。", "é", "...", "x_y"],
    END,
    "\n",
    "\n\n",
    "   ",
]
TEXT = "".join(random.Random(0).choices(PARTS + [" "] * 9, k=9000)) + "a" * 3000 + " the end\n"
LONG = TEXT * 5  # A file is read 65,536 characters at a time.


def trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "words":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:  # Its tokens span words, and it marks the start of every text.
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Prepend("▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=[END], show_progress=False)
    tokenizer.train_from_iterator(TEXT[:9000].split(END), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


@pytest.mark.parametrize("kind", ["bytes", "words", "unsplit"])
def test_windows_are_those_of_the_whole_text(tmp_path, kind):
    tokenizer, file = trained(kind), tmp_path / "text.txt"
    pieces = [TEXT[start : start + 700] for start in range(0, len(TEXT), 700)]
    runs = list(long_texts.token_runs(tokenizer, pieces))
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert len(runs) > 20 and [token for run in runs for token in run] == ids

    file.write_text(LONG, encoding="utf-8")
    assert len(list(long_texts.file_pieces(file))) > 2
    ids = tokenizer.encode(LONG, add_special_tokens=False)
    second = len(ids) // 50 // 2 * 50
    assert text_windows(file, tokenizer, 2, 50) == [ids[:50], ids[second : second + 50]]
    assert text_windows(file, tokenizer, 2, len(ids) + 1) == [ids]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LONG.replace("\n", "\r\n").encode("utf-8-sig") * 2 + b"\x1a"),
        ("a.txt", LONG.replace("\n", "\r").encode("utf-16")),
        ("a.txt", b"plain " * 12_000 + "café crème".encode("cp1252")),
        ("a.txt.gz", gzip.compress(LONG.encode())),
    ],
    ids=["windows", "wide", "late accents", "gzip"],
)
def test_pieces_read_as_the_whole_file_does(tmp_path, name, content):
    (file := tmp_path / name).write_bytes(content)
    assert "".join(long_texts.file_pieces(file)) == read_text(file)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n" * 40_000, "empty or too short"),
        ("a.txt", LONG.encode() + b"\x81 and more", "not valid UTF-8"),
        ("a.txt.gz", gzip.compress(LONG.encode())[:-20], "cannot be read"),
    ],
    ids=["blank", "damaged", "cut short"],
)
def test_late_faults_are_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CalibrationError, match=message):
        text_windows(tmp_path / name, tiny_tokenizer(), 2, 8)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tmp_path):
    tokenizer, peaks = tiny_tokenizer(), []
    for lines in 7000, 28_000:
        (tmp_path / "a.txt").write_text("The river passes an old mill.\n" * lines)
        tracemalloc.start()
        text_windows(tmp_path / "a.txt", tokenizer, 2, 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
