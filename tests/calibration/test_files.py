import bz2
import gzip
import json
import lzma
import os
import textwrap
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from saliq.calibration import Calibration, embedded, limits, read_text
from saliq.calibration.notes import Notes
from saliq.calibration.readers.files import read_file
from saliq.core.errors import CalibrationError

TEXTS = ['She said "yes"; he left.', "The café, I think, costs €5."]
LINES = "\n".join(TEXTS) + "\n"
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
A, B = '"She said ""yes""; he left."', '"The café, I think, costs €5."'
CSV = f"id,text\n1,{A}\n2,{B}\n"


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


PARQUET = parquet([{"Text": text} for text in [*TEXTS, None]])
SAVED = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with a mark": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-le": lambda text: text.encode("utf-32-le"),
    "utf-32-be": lambda text: text.encode("utf-32-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
}
RETYPED = {
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last line end": str.rstrip,
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "no-break spaces": lambda text: text.replace("I think", "I\xa0think"),
}
FORMS = {
    "LINES.TXT": LINES,
    "lines.txt.gz": gzip.compress(LINES.encode()),
    "lines.txt.bz2": bz2.compress(LINES.encode()),
    "lines.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "lines.json": JSON_LINES,
    "json-lines.txt": JSON_LINES,
    "strings.json": json.dumps(TEXTS),
    "list.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "wrapped.json": json.dumps({"data": [{"text": text} for text in TEXTS]}),
    "fenced.jsonl": f"```json\n{JSON_LINES}```\n",
    "semicolons.csv": f"id;TEXT\n1;{A}\n2;{TEXTS[1]}\n",
    "tabs.csv": f"id\ttext\n1\t{A}\n2\t{B}\n",
    "unquoted.tsv": f"id\ttext\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n",
    "unicode-text.txt": f"id\ttext\n1\t{A}\n2\t{B}\n".encode("utf-16"),
    "stated.csv": f"sep=^\nid^text\n1^{A}\n2^{B}\n",
    "titled.csv": f"Exported text,\nMade on Monday,\n,\n{CSV},\n",
    "titled-unknown.csv": f"Export\nKeys,,Values\nid,body,n\n1,{A},3\n2,{B},4\n",
    "preamble.csv": f"Exported by,Ann\nRows,2\n{CSV}",
    "preamble-without-numbers.csv": f"Exported by,Ann\nauthor,text\nAnn,{A}\nBob,{B}\n",
    "years.csv": f"text,2024,2025\n{A},1,2\n{B},3,4\n",
    "repeated-header.csv": f"id,text\n1,{A}\nid,text\n2,{B}\n",
    "index.csv": f",Text\n0,{A}\n1,{B}\n",
    "one-column.csv": f"text\n{A}\n{TEXTS[1]}\n",
    "empty-columns.csv": f"text;;\n{A};;\n{B};;\n",
    "no-header.csv": f"{A}\n{B}\n",
    "data.parquet": PARQUET,
    "data.parquet.gz": gzip.compress(PARQUET),
    "pages.parquet.gz": PARQUET,
}
REFUSED = {
    "empty.txt": ("", "empty.txt is empty or blank"),
    "header.csv": ("id,text\n", "header.csv is empty or blank"),
    "empty.json": ("[]", "empty or blank"),
    "two.csv": (f"title,body\n{A},{B}\n", "two.csv: .*'title', 'body'.*--calib-column"),
    "twins.csv": (f"text,text\n{A},{B}\n", "rename one"),
    "headless.csv": (f"1,{A}\n2,{B}\n", "no header row"),
    "headless-short.csv": (f"2,text,See you soon\n3,email,{B}\n", "no header row"),
    "commas.csv": (f"id,text\n1,{A}\n2,{TEXTS[1]}\n", "line 3 has 4 fields, but the header has 2"),
    "open.csv": ('id,text\n1,fine\n2,"open\n3,more\n', "line 3: a quotation mark is not closed"),
    "broken.jsonl": (JSON_LINES + "{'text': 1}\n", "line 3, column 2: not valid JSON"),
    "cut.json": (json.dumps(TEXTS)[:-5], "not valid JSON"),
    "deep.json": ("[" * 100_000, "cannot be read as JSON"),
    "cut.txt.gz": (gzip.compress(LINES.encode())[:30], "cannot be read"),
    "cut.parquet": (PARQUET[:-20], "cannot be read as parquet"),
    "book.xlsx": (b"PK\x03\x04....", "save it as CSV"),
    "picture.png": (bytes(range(256)), "not a text file"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cyrillic.txt": ("Привет, как дела?".encode("cp1251"), "line 1: .*save it as UTF-8"),
    "mixed.txt": (LINES.encode() + b"caf\xe9", "line 3: not valid UTF-8"),
}


@pytest.mark.parametrize("change", SAVED | RETYPED)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_files_count_as_people_save_them(run, save, name, change):
    content = {"a.txt": LINES, "a.jsonl": JSON_LINES, "a.csv": CSV}[name]
    calibration = run(save(name, (SAVED | RETYPED)[change](content)))
    assert calibration.fingerprint == run(TEXTS).fingerprint
    assert calibration.origin == "a local file"


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(texts, save, name):
    assert texts(str(save(name, FORMS[name]))) == TEXTS


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_its_cause(run, save, name):
    content, message = REFUSED[name]
    with pytest.raises(CalibrationError, match=message):
        run(save(name, content))


@pytest.mark.parametrize("change", SAVED)
def test_read_text_changes_only_the_encoding(save, change):
    text = " = Title = \n\n" + LINES
    assert read_text(save("a.txt", SAVED[change](text))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_that_a_detector_finds_unlikely_is_read_as_it_was_saved(save, encoding):
    documents = embedded.documents("mathematics").calibration
    for text in ["ÀÉÈ ÇA VA TRÈS ÉTÉ", *(text for text in documents if isinstance(text, str))]:
        assert read_text(save("a.txt", text.encode(encoding))) == text


def test_read_text_refuses_what_it_cannot_read_whole(save, tmp_path):
    os.truncate(save("a.txt", "a"), 128 * limits.MIB + 1)
    for path, message in [
        (tmp_path / "a.txt", "larger than 128 MiB"),
        (save("a.txt.gz", gzip.compress(b"a" * limits.MIB) * 129), "larger than 128 MiB"),
        (tmp_path / "missing.txt", "no such file"),
        (tmp_path, "cannot be read"),
    ]:
        with pytest.raises(CalibrationError, match=message):
            read_text(path)


def test_a_named_column_is_found_under_a_title(texts, save):
    path = save("a.csv", f"My notes\nTitle;Body\nOn a refusal;{A}\nOn the price;{B}\n")
    assert texts(path, column="body") == TEXTS


@pytest.mark.parametrize(
    ("table", "other"),
    [
        (f"id,kind,body\n1,email,{A}\n2,text,See you soon\n3,email,{B}\n", "See you soon"),
        (f"id;kind;body\n1;email;{A}\n2;email;{B}\n3;Content;Bye\n", "Bye"),
        (f"kind,body\ntext,See you soon\nemail,{A}\ncall,{B}\n", "See you soon"),
        (f"Export\nsent,in,out,body\n1 May,question,answer,Hi\n2 May,a,b,{A}\n,,,{B}\n", "Hi"),
        (f"id,body\n1,{A}\n2,text\n3,{B}\n", "text"),
        (f'id,body\n1,{A}\n2,"Some\ntext\nhere"\n3,{B}\n', "Some\ntext\nhere"),
        (f'id,text\n1,{A}\n2,"Sizes:\na|text|c\n1|2|3"\n3,{B}\n', "Sizes:\na|text|c\n1|2|3"),
        (f"id,text\n1,{A}\n2,a|content|c\n3,{B}\n", "a|content|c"),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(texts, save, table, other):
    assert texts(save("a.csv", table)) == sorted([*TEXTS, other])


def test_rows_above_the_header_are_not_skipped_in_silence(run, save):
    notes = run(save("a.csv", FORMS["titled.csv"])).notes
    assert notes[0] == "The header of a.csv is on line 4. Skipped 2 rows above it."


def test_a_field_may_be_very_long_and_span_lines(texts, save):
    field = "line one\nline two" * 20_000
    path = save("a.csv", f'id,text\n1,"{field}"\n'.replace("\n", "\r\n"))
    assert texts(path, samples=1) == [field[:512]]


def test_a_tab_separated_text_may_begin_with_a_quotation(texts, save):
    assert texts(save("a.tsv", 'id\ttext\n1\t"No," he said.\n')) == ['"No," he said.']


def test_a_stray_zero_byte_does_not_make_a_short_file_utf_16(texts, save):
    path = save("a.csv", f"id,kind,sender,text\n1,email,Ann\0,{A}\n2,email,Bob,{B}\n")
    assert texts(path) == TEXTS


def test_half_an_emoji_is_replaced(texts, save):
    assert texts(save("a.jsonl", r'{"text": "cut \ud83d"}')) == ["cut \ufffd"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("code.txt", "def f(x):\n    if x:\n        return 1\n\n    return 2"),
        ("prose.txt", textwrap.fill("It rained on the harbour all day and all night. " * 8, 40)),
        ("braces.txt", '{"name": NAME} is the shape\nof each record'),
        ("notes.md", LINES.strip()),
        ("script.py", "import os\nprint(os.name)"),
    ],
)
def test_wrapped_prose_and_code_keep_their_lines(texts, save, name, text):
    assert texts(save(name, text)) == [text]


def test_long_lines_are_documents(texts, save):
    lines = [f"{number} " + "word " * 50 + "end" for number in range(3)]
    assert texts(save("a.txt", "\n".join(lines))) == lines


def test_a_folder_gives_its_data_files(run, texts, save, tmp_path):
    save("a.txt", TEXTS[0])
    save("deep/b.jsonl", json.dumps({"text": TEXTS[1]}))
    save("README.md", "About this data.")
    save(".git/HEAD", "ref: main")
    save("logo.png", bytes(range(256)))
    assert texts(tmp_path) == TEXTS
    calibration = run(tmp_path)
    assert calibration.origin == "a local folder"
    assert calibration.notes[0].endswith("1 unreadable file, such as: logo.png is not a text file.")


def test_a_list_of_paths_is_read(run, texts, save):
    paths = [save("a.txt", TEXTS[0]), save("b.txt", TEXTS[1])]
    assert texts(paths) == TEXTS
    assert run(paths).origin == "2 local paths"


def test_a_stored_origin_gives_way_to_one_without_a_file_name(run, save):
    fresh = run(save("train.jsonl", JSON_LINES))
    stored = Calibration.from_json(fresh.to_json() | {"origin": "train.jsonl"})
    assert stored.with_media_of(fresh) == fresh


def test_a_broken_data_file_in_a_folder_is_not_skipped(run, save, tmp_path):
    save("a.txt", LINES)
    save("b.jsonl", "{broken")
    with pytest.raises(CalibrationError, match=r"b\.jsonl, line 1"):
        run(tmp_path)


def test_empty_and_overfull_folders_are_refused(run, tmp_path):
    with pytest.raises(CalibrationError, match="holds no files"):
        run(tmp_path)
    for number in range(20_001):
        (tmp_path / f"{number}.txt").touch()
    with pytest.raises(CalibrationError, match="more than 20,000 files"):
        run(tmp_path)


@pytest.mark.skipif(not os.access("/dev/fd", os.F_OK), reason="needs /dev/fd")
def test_a_pipe_can_be_read(texts):
    reading, writing = os.pipe()
    os.write(writing, LINES.encode())
    os.close(writing)
    assert texts(f"/dev/fd/{reading}") == TEXTS
    os.close(reading)


MANY = [f"Café number {number:04} is open." for number in range(300)]
LARGE = {
    "a.txt": "\n".join(MANY),
    "a.jsonl": "\n".join(json.dumps({"text": text}) for text in MANY),
    "a.json": json.dumps([{"text": text, "ok": True} for text in MANY], indent=1),
    "a.csv": "id,text\n" + "\n".join(f'1,"{text}"' for text in MANY),
    "a.parquet": parquet([{"text": text} for text in MANY]),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_file_is_read_in_part_wherever_the_limit_falls(save, name):
    path = save(name, LARGE[name])
    for limit in range(300, 360):
        notes = Notes()
        found = list(read_file(path, None, notes, limit, sees=False))
        assert 2 < len(found) < 100
        assert found == MANY[: len(found)]
        assert notes.lines[0].startswith("Only the first")


def test_a_run_reads_32_mib_of_a_file(run, texts, save):
    lines = [json.dumps({"text": text, "padding": "0" * limits.MIB}) for text in MANY[:33]]
    path = save("a.jsonl", "\n".join(lines))
    assert texts(path, samples=1000) == MANY[:31]
    assert run(path).notes[0] == "Only the first 32 MiB of a.jsonl were read."


def test_a_large_json_object_is_refused(run, save):
    with pytest.raises(CalibrationError, match=r"too large.*JSON Lines"):
        run(save("a.json", json.dumps({"data": ["a" * limits.MIB] * 33})))
