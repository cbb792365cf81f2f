import unicodedata
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerid.data import tables
from speakerid.data.numeric_tables import read_numbers
from speakerid.data.tables import read_key_value_lines, read_table, write_table
from speakerid.errors import SpeakerIdError, SpeakerIdWarning

CLEAN = "path,speaker,start\na b.wav,007,1.5\nc.wav,NA,2\n"
VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\nPath ; SPEAKER;start\na b.wav;007;1,5\n;;\nc.wav;NA;2",
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": 'path  speaker start\n"a b.wav"\t007 1.5 \n  c.wav NA 2\n',
    "titles": "The path of each clip,,\n\n# made by me\n" + CLEAN + ",,\n \n",
    "quotes": '"path","speaker","start"\n"a b.wav", "007","1,5"\n"c.wav","NA","2"\n',
    "empty columns": ",path,speaker,,start,\n0,a b.wav,007,,1.5,\n1,c.wav,NA,,2,\n",
    "notes": 'path,speaker,start,note\na b.wav,007,1.5,"two\nlines"\nc.wav,NA,2\n',
}


@pytest.fixture
def write_table_file(tmp_path):
    def write_content(text):
        path = tmp_path / "table.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_content


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_table_variants_give_same_cells(write_table_file, text):
    table = read_table(write_table_file(text), header={"path"})
    assert table.get_strings("path") == ["a b.wav", "c.wav"]
    assert table.get_names("speaker") == ["007", "NA"]
    assert table.parse_numbers("start").tolist() == [1.5, 2]


def test_single_column_keeps_spaces_and_commas(write_table_file):
    table = read_table(write_table_file("path\nmy clip, 1.wav\n"), header={"path"})
    assert table.get_strings("path") == ["my clip, 1.wav"]


def test_names_are_normalized_and_strings_are_not(write_table_file):
    decomposed = unicodedata.normalize("NFD", "Zoë")
    table = read_table(write_table_file(f"path\n{decomposed}\n"), header={"path"})
    assert (table.get_names(0), table.get_strings(0)) == (["Zoë"], [decomposed])


def test_empty_numeric_cell_needs_default(write_table_file):
    table = read_table(write_table_file("path,end\na,\nb,2\n"), header={"path"})
    assert table.parse_numbers("end", default=-1).tolist() == [-1, 2]
    with pytest.raises(SpeakerIdError, match="line 2: '' is not a number"):
        table.parse_numbers("end")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        ("path\nZoë\n".encode("latin-1"), "not UTF-8"),
        ("path,Path\na,b\n", "more than one column"),
        ("path,start\n\na,1,5\n", "line 3: expected 2 cells, found 3"),
        ('path,start\n"a,1\nb,2\n', "unclosed quote"),
    ],
)
def test_invalid_table_error_names_cause(write_table_file, text, message):
    with pytest.raises(SpeakerIdError, match=message):
        read_table(write_table_file(text), header={"path"})


def test_line_numbers_continue_across_blocks(write_table_file, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTERS", 50)
    text = "path,note\n" + "".join(f'{i}.wav,"a\nb"\n' for i in range(40))
    table = read_table(write_table_file(text), header={"path"})
    assert table.get_strings("note") == ["a\nb"] * 40
    assert table.line_numbers.tolist() == list(range(2, 82, 2))


def test_key_value_lines_split_at_first_whitespace(write_table_file):
    table = read_key_value_lines(write_table_file('a  sox "x y.wav" -t wav - |\r\n\nb\tb.wav\nc\n'))
    assert table.get_names(0) == ["a", "b", "c"]
    assert table.get_strings(1) == ['sox "x y.wav" -t wav - |', "b.wav", ""]
    assert table.line_numbers.tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("text", "values", "names"),
    [
        ("1.5\n-2e1\n", [[1.5], [-20]], None),
        ("height cm\n1.5\n2\n", [[1.5], [2]], ("height cm",)),
        ("x\n1,5\n2,25\n", [[1.5], [2.25]], ("x",)),
        ("870,85\n3,05\n", [[870.85], [3.05]], None),
        ("My data\nX,y\n1,5\n2,25\n", [[1, 5], [2, 25]], ("X", "y")),
        ("1,5\n2,2.5\n", [[1, 5], [2, 2.5]], None),
        ("1 5\n2 3\n", [[1, 5], [2, 3]], None),
        ("1,5 2,5\n3 4,5\n", [[1.5, 2.5], [3, 4.5]], None),
        ("1,5;2,5\n\u22123;4\n", [[1.5, 2.5], [-3, 4]], None),
        ('x\n"1,664.5"\n2.5\n', [[1664.5], [2.5]], ("x",)),
        ("1.664,5;1\xa0000\n2,5;3\n", [[1664.5, 1000], [2.5, 3]], None),
        (",a,b\n0,1.5,2\n1,3,4\n", [[1.5, 2], [3, 4]], ("a", "b")),
    ],
)
def test_numeric_tables_are_parsed(write_table_file, text, values, names):
    data, columns = read_numbers(write_table_file(text))
    assert (data.tolist(), columns) == (values, names)


@pytest.mark.parametrize("separator", " ;\t")
def test_decimal_commas_are_parsed_beside_text_columns(write_table_file, separator):
    with pytest.warns(SpeakerIdWarning, match="skipped non-numeric"):
        data, _ = read_numbers(write_table_file("a b 1,5\nc d 2,5\n".replace(" ", separator)))
    assert data.tolist() == [[1.5], [2.5]]


def test_title_is_not_used_as_header(write_table_file):
    with pytest.warns(SpeakerIdWarning, match="skipped as a title"):
        assert read_numbers(write_table_file("Sizes\n1.5,2\n2.5,3\n"))[0].tolist() == [
            [1.5, 2],
            [2.5, 3],
        ]


def test_text_column_is_skipped_with_warning(write_table_file):
    with pytest.warns(SpeakerIdWarning, match="species"):
        data, names = read_numbers(write_table_file("size,species\n1.5,a\n2.5,b\n"))
    assert (data.tolist(), names) == ([[1.5], [2.5]], ("size",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5\n2,25\n", "line 1: '1,5' may be one number or two"),
        ("x\n870\n1,129\n", "line 3: '1,129' may have a decimal or a thousands comma"),
        ("1.5;1\n2,5;1\n", "line 2: '2,5' has a comma"),
        ("1.5\nnan\n", "line 2: 'nan' is not finite"),
        ("1.5\n2\n12 kg\n3\n", "line 3"),
        ("1.5,x\n1.5,2\n2.5,3\n", "line 1: 'x' is not a number"),
        ("1.5\n1.5,2\n2.5,3\n", "line 1: expected 2 cells"),
        ("1.5 2\n2.5 3\n4\n", "line 3: expected 2 cells"),
        ("just words\n", "no column of numbers"),
    ],
)
def test_invalid_or_ambiguous_numbers_are_rejected(write_table_file, text, message):
    with pytest.raises(SpeakerIdError, match=message):
        read_numbers(write_table_file(text))


def test_npy_is_mapped_and_never_unpickled(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(3.0))
    data, _ = read_numbers(path)
    assert isinstance(data, np.memmap)
    assert data.tolist() == [[0], [1], [2]]
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(SpeakerIdError, match="file of numbers"):
        read_numbers(tmp_path / "objects.npy")


NAMES = st.text("ab é,;\"'=+-#@1", min_size=1, max_size=6).filter(lambda name: name == name.strip())


@given(st.lists(st.tuples(NAMES, NAMES), min_size=1), st.sampled_from(["csv", "tsv", "txt"]))
def test_written_names_round_trip(tmp_path_factory, rows, suffix):
    path = tmp_path_factory.getbasetemp() / f"names.{suffix}"
    write_table(path, rows, ["path", "speaker"])
    assert read_table(path, header={"path"}).cells.rows() == rows


def test_formula_is_escaped_for_spreadsheets(tmp_path):
    write_table(tmp_path / "a.csv", [("=1+1", -1.5, None)], ["id", "score", "end"])
    assert (tmp_path / "a.csv").read_text() == "id,score,end\n'=1+1,-1.5,\n"


@given(st.lists(st.sampled_from([*'\n\n\t ,;"#-.', "path", "1", "2.5", "é", "\r"]), max_size=30))
def test_corrupt_tables_give_result_or_speakerid_error(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "corrupt.txt"
    path.write_text("".join(tokens), encoding="utf-8")
    with warnings.catch_warnings(action="ignore"):
        with suppress(SpeakerIdError):
            table = read_table(path, header={"path"})
            assert len(table) == table.cells.height
        with suppress(SpeakerIdError):
            assert np.isfinite(read_numbers(path)[0]).all()
