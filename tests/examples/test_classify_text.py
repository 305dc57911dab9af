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
    ],
    ids=["clean", "from a spreadsheet", "typed"],
)
def test_every_form_gives_the_same_rows(saved, tmp_path):
    from classify_text import read_rows

    (path := tmp_path / "rows.csv").write_bytes(saved.encode())
    assert read_rows(path, ["text", "label"], ",") == ROWS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "one column named 'text'"),
        (b"text;label\na;b\n", r"but has \['text;label'\]"),
        (b"text,label\na,b\nwell, no,c\n", "line 3 has 3 fields"),
        (b"text,label\na,b\nc,\n", "line 3 has no label"),
        (b'text,label\n"a,b\nc,d\n', "unexpected end of data"),
        (b"text,label\na,b\nc,b\n", "two different labels"),
        (b"text,label\ncaf\xe9,b\n", "in UTF-8.*0xe9"),
    ],
)
def test_a_bad_file_is_named_before_any_work(saved, message, tmp_path):
    from classify_text import main

    (path := tmp_path / "rows.csv").write_bytes(saved)
    with pytest.raises(SystemExit, match=f"rows.csv.*{message}"):
        main(["--csv", str(path)])
