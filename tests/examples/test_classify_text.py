"""The classification example reads CSV files as people save them."""

import pytest

pytestmark = pytest.mark.tensorflow

ROWS = [('Hi, "you"\nthere', "sí"), ("007", "NA"), ("", "sí"), ("x" * 200_000, "NA")]
CLEAN = f'text,label\n"Hi, ""you""\nthere",sí\n007,NA\n,sí\n{ROWS[3][0]},NA\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("í\n", "í\r\n").replace("A\n", "A\r\n") + ",\r\n\r\n",
        CLEAN.replace("text,label", 'text , "label"').replace("007,NA", "007, NA ").rstrip(),
        CLEAN.replace("text,label", "TEXT,LABEL"),
        CLEAN.replace(",", ";").replace("Hi;", "Hi,"),
        'Requests, "May\n\n' + CLEAN,
    ],
    ids=["clean", "from a spreadsheet", "typed", "capitals", "semicolons", "title"],
)
def test_every_form_gives_the_same_rows(saved, tmp_path):
    from classify_text import read_rows

    (path := tmp_path / "rows.csv").write_bytes(saved.encode())
    assert read_rows(path, ["text", "label"], None) == ROWS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "no line names the columns"),
        (b"text:label\na:b\n", "the first is 'text:label'.*--delimiter"),
        (b"Text,TEXT,label\na,b,c\n", "one column named 'text'"),
        (b"Title\ntext,label\na,b\ntext,label\n", "line 4 repeats the header"),
        (b"text,label\na,b\nwell, no,c\n", "line 3 has 3 fields"),
        (b"text,label\na,bill\nc,Bill.\n", "line 3 has the label 'Bill.'.*'bill'"),
        (b"text,label\na,b\nc,\n", "line 3 has no label"),
        (b'text,label\n"a,b\nc,d\n', "quotes do not match, at or before line 3"),
        (b"text,label\na,b\nc,b\n", "two different labels"),
        (b"text,label\ncaf\xe9,b\n", "in UTF-8.*0xe9"),
    ],
)
def test_a_bad_file_is_named_before_any_work(saved, message, tmp_path):
    from classify_text import main

    (path := tmp_path / "rows.csv").write_bytes(saved)
    with pytest.raises(SystemExit, match=f"rows.csv.*{message}"):
        main(["--csv", str(path)])
