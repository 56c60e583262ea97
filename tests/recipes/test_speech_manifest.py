import csv
import io
import json

import pytest
import soundfile
from speech.audio import DataError
from speech.history import TrainingHistory
from speech.manifest import read_manifest, read_splits

from tests.recipes.tones import tone

CLEAN = 'id,audio,text\nu1,clips/1.wav,one\nu2,clips/2.flac,"café, two"\n'
LINES = (
    '{"id": "u1", "audio": "clips/1.wav", "text": "one"}\n{"id": "u2", "audio": "clips/2.flac", "text": "café, two"}\n'
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/1.wav", tone(1), 8000)
    soundfile.write(tmp_path / "clips/2.flac", tone(2, 16000, seconds=0.25), 16000)
    (tmp_path / "clips/noise.wav").write_text("not audio")

    def read(content):
        (tmp_path / "manifest").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(tmp_path / "manifest", 8000)

    return read


FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": "id;audio;text\nu1;clips/1.wav;one\nu2;clips/2.flac;café, two",
    "tabs": "id\taudio\ttext\nu1\tclips/1.wav\tone\nu2\tclips/2.flac\tcafé, two\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "header case": CLEAN.replace("id,audio,text", "ID, Audio ,TEXT"),
    "other names": CLEAN.replace("id,audio,text", '"ID","Audio Path","wrd"'),
    "title": "My corpus\n" + CLEAN,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",c", " , c").replace('two"', ' two" '),
    "backslashes": CLEAN.replace("/", "\\"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "line break in a cell": CLEAN.replace(" two", "\ntwo"),
    "json lines": LINES,
    "json lines from windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace("text", "Text"),
    "json lines under a comment": "# Made by prepare.py\n" + LINES,
    "json lines under a comment that names the columns": "# id, audio, text\n" + LINES,
    "json lines under a title": "[draft] My corpus\n\n" + LINES,
    "json lines among comments": LINES.replace("\n", '\n  // {"audio": "gone.wav", "text": "a"}\n# Next\n'),
    "comment that names the columns": "# Columns: id, audio, text\n" + CLEAN,
    "json lines in a fence": f"```json\n{LINES}```\n",
    "header as a comment": "# " + CLEAN,
    "title in brackets": "[draft] My corpus\n" + CLEAN,
    "comments among rows": CLEAN.replace("\n", "\n# Next\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_files_result(read, tmp_path, form):
    assert [each[:4] for each in read(FORMS[form])] == [
        ("u1", "one", 0.16, (tmp_path / "clips/1.wav",)),
        ("u2", "café, two", 0.25, (tmp_path / "clips/2.flac",)),
    ]


def test_a_curled_apostrophe_is_a_plain_one(read):
    assert read("audio,text\nclips/1.wav,it\u2019s\n")[0].text == "it's"


def test_a_transcript_that_is_a_number_stays_as_written(read):
    assert read(LINES.replace('"one"', "1.50"))[0].text == "1.50"


def test_a_row_whose_id_looks_like_a_comment_is_kept(read):
    assert [each.id for each in read(CLEAN.replace("\nu", "\n#"))] == ["#1", "#2"]


def test_without_ids_the_paths_name_the_rows(read, tmp_path):
    path = tmp_path / "clips/1.wav"
    assert [each.id for each in read(f"path,text\n{path},a\n{path},b\n")] == [str(path), f"{path}#2"]


def test_every_bad_file_is_named_with_its_row(read):
    with pytest.raises(DataError) as caught:
        read(CLEAN + "\nu3,gone.wav,a\nu4,clips/noise.wav,a\nu5,clips,a\n")
    caught.match(r"row 5: .*gone.wav does not exist")
    caught.match(r"row 6: .*noise.wav cannot be read")
    caught.match(r"row 7: .*clips cannot be read")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("audio,text\n", "no rows"),
        ("audio,label\nclips/1.wav,a\n", "no header with .* a column text"),
        (CLEAN.encode("cp1252"), "row 3: this is not UTF-8"),
        (CLEAN + "\0\0\0", "is not UTF-8 text"),
        (CLEAN.replace('"', ""), "row 3: there are more cells"),
        (CLEAN.replace("one", '"one'), "row 2: .*Close each quote"),
        ('audio,text\nclips/1.wav,"He said\nclips/2.flac,no more"\n', "row 2: a quote in 'text' is closed only"),
        (CLEAN.replace("one", ""), "row 2: 'text' is empty"),
        (CLEAN.replace("u2", "u1"), "row 3: the id 'u1' is on row 2"),
        ("wav,path,text\nclips/1.wav,x,a\n", "both 'wav' and 'path'"),
        ("wav,start,text\nclips/1.wav,0.0,a\nclips/1.wav,0.1,a\n", "^[^\n]*row 3: 'start' selects a part"),
        ("wav,start,stop,text\nclips/1.wav,0,800,a\n", "row 2: 'stop' selects a part"),
        ("wav,Start Time,text\nclips/1.wav,0.1,a\n", "row 2: 'Start Time' selects a part"),
        ("wav,end_time,text\nclips/1.wav,0.1,a\n", "row 2: 'end_time' selects a part"),
        (LINES.replace('"one"', "NaN"), "row 1: 'text' is empty"),
        ("# Nothing yet\n", "no line that is a JSON object, and no header"),
        ("# A comment\n" + LINES[:-5], "row 3: this is not a JSON object"),
        (LINES[12:], "row 1: this is not a JSON object"),
        (LINES + "The end\n", "row 3: this is not a JSON object"),
        ("# A comment\n[\n" + LINES + "]", "row 2: this is not a JSON object, but a list"),
        (LINES.replace("}\n", "},\n"), r"row 1: this is not a JSON object \(Extra data at character 52\)"),
        (LINES[:-5], "row 2: this is not a JSON object"),
        (LINES.replace('"one"', '["one"]'), "row 1: 'text' must be a string"),
        (LINES.replace('"audio"', '"sound"'), "row 1: it lacks a column audio"),
    ],
)
def test_a_manifest_that_is_wrong_or_ambiguous_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_held_out_sets_are_carved_by_file_whatever_the_order_of_rows(tmp_path):
    for number in range(20):
        soundfile.write(tmp_path / f"{number}.wav", tone(number / 2), 8000)
    rows = [json.dumps({"audio": f"{number % 20}.wav", "text": "a"}) for number in range(40)]
    results = []
    for order in (rows, rows[::-1]):
        (tmp_path / "all.jsonl").write_text("\n".join(order))
        splits = read_splits(str(tmp_path / "all.jsonl"), None, None, 8000)
        results.append([{each.audio for each in split} for split in splits])
    assert results[0] == results[1]
    assert [len(files) for files in results[0]] == [16, 2, 2] and len(set.union(*results[0])) == 20


def test_a_copy_or_another_path_to_a_file_is_carved_with_it(tmp_path):
    (tmp_path / "copies").mkdir()
    rows = ["audio,text"]
    for number in range(20):
        for folder in (tmp_path, tmp_path / "copies"):
            soundfile.write(folder / f"{number}.wav", tone(number / 2), 8000)
        rows += [f"{prefix}{number}.wav,{number}" for prefix in ("", "copies/", "copies/../")]
    (tmp_path / "all.csv").write_text("\n".join(rows))
    texts = [{each.text for each in split} for split in read_splits(str(tmp_path / "all.csv"), None, None, 8000)]
    assert [len(split) for split in texts] == [16, 2, 2] and len(set.union(*texts)) == 20


def test_a_held_out_file_that_is_trained_on_is_reported_once(tmp_path, caplog):
    for name, digit in {"a": 1, "b": 2, "copy": 1, "c": 3}.items():
        soundfile.write(tmp_path / f"{name}.wav", tone(digit), 8000)
    for split, names in {"train": ["a"], "valid": ["b"], "test": ["copy", "c"]}.items():
        (tmp_path / split).write_text("audio,text\n" + "".join(f"{name}.wav,x\n" for name in names))
    splits = read_splits(*(str(tmp_path / split) for split in ("train", "valid", "test")), 8000)
    history = TrainingHistory(splits, 8000, trains=True)
    history.load_state_dict(history.state_dict())
    (message,) = caplog.messages
    assert message.startswith("1 test recording(s), such as ['copy.wav'], are in the training set too")


SENTENCES = ['"Hamlet" is a play.', '"Never closed', 'He said "no"', '"Yes," she said, "go."', 'A 12" record']


@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\t\n# Next\n"])
def test_a_tsv_of_common_voice_keeps_every_row_and_its_quotes(read, tmp_path, end):
    rows = ["client_id\tpath\tsentence\tup_votes\tsegment", *(f"c\t1.wav\t{text}\t2\t" for text in SENTENCES)]
    utterances = read(end.join(rows) + end)
    assert [each.text for each in utterances] == SENTENCES
    assert {each.audio for each in utterances} == {(tmp_path / "clips/1.wav",)}


@pytest.mark.parametrize("extra", [[], ["two\nlines"], ["a\ttab"]])
def test_a_tsv_that_a_spreadsheet_has_quoted_gives_the_same(read, extra):
    file = io.StringIO()
    csv.writer(file, "excel-tab").writerows([("path", "sentence"), *(("1.wav", text) for text in SENTENCES + extra)])
    assert [each.text for each in read(file.getvalue())] == SENTENCES + [" ".join(text.split()) for text in extra]
