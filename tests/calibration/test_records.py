import pyarrow
import pytest

from saliq.core.errors import CalibrationError

TEXTS = ["A cat sat down.", "The dog ran off."]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    "data",
    [
        TEXTS,
        set(TEXTS),
        iter(RECORDS),
        [{" Text ": TEXTS[0]}, {"CONTENT": TEXTS[1]}],
        [{"id": 1, "body": TEXTS[0], "tag": "pets"}, {"id": 2, "body": TEXTS[1], "tag": "pets"}],
        [*RECORDS, {"id": 2, "text": None}, {"id": 3}, {}, None],
        {"text": TEXTS, "version": 2},
        {"text": dict(enumerate(TEXTS))},
        {"test": [{"text": "No."}], "train": RECORDS},
        {"data": RECORDS, "description": "Two texts about pets"},
        {"result": {"rows": RECORDS}},
        {"first": RECORDS[0], "second": RECORDS[1]},
        pyarrow.Table.from_pylist(RECORDS),
    ],
)
def test_texts_in_any_container(texts, data):
    assert texts(data) == TEXTS


def test_datasets_and_frames(texts):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list([*RECORDS, {"id": 2, "text": None}])
    frame = data.to_pandas().convert_dtypes().set_index([[7, 8, 9]])
    forms = [data, data["text"], data.to_iterable_dataset(), datasets.DatasetDict(train=data)]
    for form in [*forms, {"text": data["text"]}, frame, frame["text"]]:
        assert texts(form) == TEXTS


def test_tags_beside_the_text_are_not_the_data(texts):
    assert texts({"body": TEXTS[0], "tags": ["pets", "cats"]}) == TEXTS[:1]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [QUESTION, ANSWER]},
        {"prompt": "Q", "messages": [QUESTION, ANSWER]},
        {"Conversations": [{"From": "Human", "Value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ANSWER]},
        {"messages": str([QUESTION, ANSWER])},
        {"chat": [QUESTION, ANSWER]},
        {"Prompt": "Q", "Response": "A"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"question": "Q", "answer": "A"},
        {"instruction": "Q", "input": "", "output": "A"},
    ],
)
def test_forms_of_a_conversation(texts, record):
    assert texts([record]) == texts(record) == ["<s>[user]Q[assistant]A"]


def test_an_instruction_keeps_its_input_and_system_prompt(texts):
    record = {"system": "S", "instruction": "Add", "input": "1 and 2", "output": 3}
    assert texts([record]) == ["<s>[system]S[user]Add\n\n1 and 2[assistant]3"]


def test_a_question_without_an_answer_is_kept(texts):
    assert texts([{"prompt": "Q", "response": ""}]) == ["<s>[user]Q[assistant]"]


def test_the_named_column_wins(run, texts):
    data = [{"text": "No.", "Long Summary": TEXTS[0]}]
    assert texts(data, column="long_summary") == TEXTS[:1]
    assert run(data).notes[0] == "Read column 'text'."


def test_one_of_several_lists_can_be_named(texts):
    assert texts({"good": RECORDS, "bad": [{"text": "No."}]}, column="good") == TEXTS


def test_a_column_that_has_no_effect_is_reported(run):
    assert "has no effect" in run(TEXTS, column="body").notes[0]


@pytest.mark.parametrize(
    ("data", "column", "message"),
    [
        ([{"title": TEXTS[0], "body": TEXTS[1]}], None, "any of 'title', 'body'.*--calib-column"),
        ([{"text": "a", "content": "b"}], None, "any of 'text', 'content'.*--calib-column"),
        ([{"text": "a", "Text": "b"}], None, "any of 'text', 'Text'; rename one"),
        ([{"id": 1, "score": 2}], None, "none of the columns 'id', 'score'"),
        (RECORDS, "body", "no column 'body'; the columns are 'id', 'text'"),
        ({"good": TEXTS, "bad": TEXTS}, None, "several lists, 'good', 'bad'"),
        ([{"messages": [{"speaker": "a", "said": "b"}]}], None, "record 1: a message needs 'role'"),
        ([{"messages": "[{'role': 'user'"}], None, "not a valid JSON list"),
        ([{"input_ids": "[1 2 ... 8 9]"}], None, "saved with '...' for its middle"),
        ([{"input_ids": ["The", "cat"]}], None, "must be integers, but one is 'The'"),
    ],
)
def test_unclear_records_get_a_cause_and_a_fix(run, data, column, message):
    with pytest.raises(CalibrationError, match=message):
        run(data, column=column)


IDS = [100, 200, 30, 40]
NUMERALS = list(map(str, IDS))


@pytest.mark.parametrize(
    "data",
    [
        NUMERALS,
        [NUMERALS],
        {"input_ids": NUMERALS},
        {"input_ids": [NUMERALS]},
        [{"input_ids": [*NUMERALS, "7"], "attention_mask": list("11110")}],
        [{"input_ids": "100 200 30 40 7", "attention_mask": "1 1 1 1 0"}],
        [{"input_ids": str(NUMERALS)}],
        [{"input_ids": "100,200,30,40"}],
        [{"input_ids": "[100 200\n  30  40]"}],
        [{"id": 1, "token_ids": NUMERALS}],
        [{"id": 1, "tokens": str(IDS)}],
        [str(IDS)],
        ["100 200 30 40"],
    ],
)
def test_token_ids_saved_as_strings_are_ids(run, data):
    assert run(data).rows == [IDS]


def test_a_text_file_of_ids_has_a_row_a_line(run, save):
    assert sorted(run(save("ids.txt", "100 200 30\n40 50 60\n")).rows) == [[40, 50, 60], IDS[:3]]
    assert run(save("ids.txt", "\n".join(NUMERALS))).rows == [IDS]


def test_numbers_among_texts_stay_text(texts):
    assert texts(["1 2 3 4", TEXTS[0]]) == ["1 2 3 4", TEXTS[0]]
    assert texts([{"text": "[1, 2, 3]"}]) == ["[1, 2, 3]"]
    assert texts({"text": ["1984", "2001"]}) == ["1984", "2001"]
