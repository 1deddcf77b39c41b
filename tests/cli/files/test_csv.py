"""Which rows and columns a CSV file has, however it was saved."""

import csv
import io
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.cli.files import csv_cells, tables, text
from tidings.cli.files.options import ReadOptions
from tidings.protocol.errors import InvalidError

CLEAN = 'id,name\n1,Zoë\n2,"two\nlines, ""quoted"""\n'
ROWS = [{"id": 1, "name": "Zoë"}, {"id": 2, "name": 'two\nlines, "quoted"'}]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip(),
        "\n" * 300 + CLEAN,
        CLEAN.replace("\n2", "\n\ufeff2"),
        'id,name\r\n1,Zoë\r\n2,"two\nlines, ""quoted"""\r\n',
        'id,name\r\r\n1,Zoë\r\r\n2,"two\nlines, ""quoted"""\r\r\n',
        'id,name\r1,Zoë\r2,"two\nlines, ""quoted"""\r',
        '\n id ; name \n\n1;Zoë\n;\n2;"two\nlines, ""quoted"""\n\n',
        'id, name\n1, Zoë\n  \n2, "two\nlines, ""quoted"""\n',
        'sep=:\nid:name\n1:Zoë\n2:"two\nlines, ""quoted"""',
        'sep=§\nid§name\n1§Zoë\n2§"two\nlines, ""quoted"""',
        'id\tname\t\t\n1\tZoë\t\t\n2\t"two\nlines, ""quoted"""\t\t\n',
        'id|name||\n1|Zoë\n2|"two\nlines, ""quoted"""|||\n',
        '"id","name"\n"1","Zoë"\n"2","two\nlines, ""quoted"""\n',
        'id,name\n1,Zoë\n2,"two\nlines, \\"quoted\\""\n',
        ',id,name\n0,1,Zoë\n1,2,"two\nlines, ""quoted"""\n',
        '"","id","name"\n"1",1,"Zoë"\n"2",2,"two\nlines, ""quoted"""\n',
        ',,id,name\n,,1,Zoë\n,,2,"two\nlines, ""quoted"""\n',
        "People\n" + CLEAN,
        "People,\n,\n" + CLEAN,
        "All people,Q1\n" + CLEAN,
        '"People" of 2030\n\n' + CLEAN,
        "Exported,2030-01-02\nBy,Ada\n\n" + CLEAN,
        'People, all of them\nid;name\n1;Zoë\n2;"two\nlines, ""quoted"""\n',
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, saved):
    assert read(saved).records == ROWS


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ("a\nZoë".encode("cp1252"), {"encoding": "cp1252"}, {"a": ["Zoë"]}),
        ("a\nZoë".encode("utf-16-le"), {"encoding": "utf-16-le"}, {"a": ["Zoë"]}),
        ("a\nZoë".encode("utf-32-be"), {"encoding": "utf-32-be"}, {"a": ["Zoë"]}),
        ("a,b;c\nx,y;3", {"separator": ";"}, {"a,b": ["x,y"], "c": [3]}),
        ("a  b\n1   x", {"separator": " "}, {"a": [1], "b": ["x"]}),
        ('a\tb\n"x" y\t"z', {"escape": "none"}, {"a": ['"x" y'], "b": ['"z']}),
        ('a,b\nC:\\new\\,"D:\\x\\"', {}, {"a": ["C:\\new\\"], "b": ["D:\\x\\"]}),
        ('a,b\n\\\\host,"\\"\\\\"', {}, {"a": ["\\\\host"], "b": ['"\\']}),
        ('a,b\n1, x\n2,"y\nu, v, w"', {}, {"a": [1, 2], "b": [" x", "y\nu, v, w"]}),
        ('a,b\n1,x\\, \\"y\\"\\\nz', {}, {"a": [1], "b": ['x, "y"\nz']}),
        ("People\na,b,c\nx,y,z", {}, {"a": ["x"], "b": ["y"], "c": ["z"]}),
        ("tags\na|b\nc\nd|e|f", {}, {"tags": ["a|b", "c", "d|e|f"]}),
        ("NAME,id\nx,1", {"names": ("id", "name")}, {"name": ["x"], "id": [1]}),
        (
            "1,x\n2,y",
            {"names": ("id", "name"), "header": False},
            {"id": [1, 2], "name": ["x", "y"]},
        ),
        ("1,x\n2,y", {"columns": ("id", "name")}, {"id": [1, 2], "name": ["x", "y"]}),
        ("1,x", {"header": False}, {"column_1": [1], "column_2": ["x"]}),
        ("a,a\n1,2", {"columns": ("a", "b"), "header_line": 1}, {"a": [1], "b": [2]}),
        ("x\n1,2\n3,4", {"header_line": 2}, {"1": [3], "2": [4]}),
        ("land,2029,2030\nFR,1,2", {}, {"land": ["FR"], "2029": [1], "2030": [2]}),
        (",0,1\n0,5,6", {}, {"0": [5], "1": [6]}),
        (",a\n3,x\n7,y", {}, {"index": [3, 7], "a": ["x", "y"]}),
        (
            "a,b\nkg\n1,2\n3,2\nthe end",
            {"skip_first": 1, "skip_last": 1},
            {"a": [1, 3], "b": [2, 2]},
        ),
        ("a,b\nx,1\nTotal,1", {"skip_last": 0}, {"a": ["x", "Total"], "b": [1, 1]}),
        ("a,b\nx,1\nTotal SA,5", {}, {"a": ["x", "Total SA"], "b": [1, 5]}),
        ("a,b\nx,1\ny,2\nTotal,4\nz,1", {}, {"a": ["x", "y", "Total", "z"], "b": [1, 2, 4, 1]}),
        ("who,n\nAda,DNF\nBob,3", {}, {"who": ["Ada", "Bob"], "n": ["DNF", "3"]}),
        ("a,b\n", {}, {"a": [], "b": []}),
        (" \n", {}, {}),
    ],
)
def test_no_row_or_character_is_lost(read, content, options, values):
    assert read(content, **options).values == values


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8.*--encoding cp1252"),
        ("a\n1\0\n", "line 2: this has a zero byte"),
        ("a,b;c\n", "line 1 may be separated by ',' or ';'"),
        ("address\nHigh St, Ely\nLow St, Rye\n", "line 2 has 2 fields for 1.*--header-line"),
        ('a,b\n"1\n1",2\n3\n', "line 4 has 1 fields for 2"),
        ("a,b\n1,2\n1,2,3\n1,2\n", "line 3 has 3 fields for 2"),
        ('a,b\n1,"\\""\n2\n', "line 3 has 1 fields for 2"),
        ("a,b\n1,2\na,b\n", "line 3 repeats the header"),
        ("a,b\n1,2\n\nid,amount\n3,4\n", "both line 1 and line 4 may be the header"),
        ('a,b\n1,"open\n2,3\n', "line 2: .*Close each quote"),
        ('a,b\n1,2\n3,"x"y\n', "line 3: .*Close each quote"),
        ("a,A\n1,2\n", "line 1 must name each column once"),
        ("a,,c\nx,y,z\n", "line 2 has a value in column 2, which has no name"),
        ('# A note\n{"a": 1}\n', "line 2 is JSON, but line 1 is not"),
        ("1,Ada,9.5\n2,Bob,3\n", "line 1 looks like data.*--columns"),
        ("Ada,2000\nBob,350\n", "line 1 looks like data"),
        ("NA,Ada\n2,Bob\n", "line 1 looks like data"),
        ("tags\na|b|c\nd|e|f\n", "line 2 has 3 fields for 1.*--separator"),
        ("a,b\nTotal,3\nx,1\ny,2\n", "line 2 is a total.*--skip-first 1"),
        ("Ada,Ely\nBob,Ely\n", "line 1 looks like data"),
        ("Ada,ada@example.com\nBob,bob@example.com\n", "line 1 looks like data"),
        ("what,mass\n,stone\nx,1\n", "line 2 has units.*--skip-first 1"),
        ("a,b,c\n,-,-\nx,1,2\n", "line 2 has units"),
        ("Wind speed,Air heat\nknots,celsius\n1,2\n", "line 2 has units"),
        ("a,b\nx,1.4\ny,2.4\nTotal:,4\n", "line 4 is a total.*--skip-last 1"),
        ("a,b\nN,1\nN,2\nN Total,3\nS,4\n", "line 4 is the total of rows above"),
        ("a,b\nx,1\nSubtotal,1\ny,2\nz,3\nSubtotal,5\nw,1\n", "line 6 is the total"),
        ("a,b\nx,1\ny,2\nTotal of 2030,3\n", "line 4 is a total"),
        ("a,b\nx,1\ny,2\nz,4\n,7\n", "line 5 is a total"),
        ("a,b\n2030-01-02,x\n2030-01-03,y\nMade by Ada,\n", "line 4 is a total or a note"),
    ],
)
def test_what_is_ambiguous_or_malformed_is_refused_with_its_line(read, content, said):
    with pytest.raises(InvalidError, match=said):
        read(content)


def test_a_total_above_a_skipped_note_is_still_named(read):
    with pytest.raises(InvalidError, match=r"line 4 is a total.*--skip-last 2"):
        read("a,b\nx,1\ny,2\nTotal,3\nA note\n", skip_last=1)


def test_what_is_passed_over_is_said_and_rows_keep_their_lines(read):
    table = read('Sales\n\nid,note\n1,"a\r\nb"\n,\n \n2,c\n')
    assert table.notes == [
        "passed over what is above the header on line 3: 'Sales'",
        "passed over 2 empty rows",
    ]
    assert [table.place(0), table.place(1)] == ["line 4", "line 8"]


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "hex"},
        {"separator": "ab"},
        {"dates": "ymd"},
        {"skip_last": -1},
        {"schema": "a what"},
        {"timezone": "Mars/Base"},
        {"header": False, "header_line": 1},
    ],
)
def test_a_bad_option_is_refused_by_its_flag(options):
    with pytest.raises(InvalidError, match=f"--{next(iter(options)).replace('_', '-')}"):
        ReadOptions(**options)


def test_an_open_quote_is_refused_without_holding_the_rest(read, monkeypatch):
    monkeypatch.setattr(csv_cells, "RECORD_BYTES_MAX", 1000)
    monkeypatch.setattr(csv_cells, "BATCH_CHARS", 100)
    monkeypatch.setattr(text, "BLOCK_BYTES", 100)
    with pytest.raises(InvalidError, match=r"line 2: .*Close each quote"):
        read('a,b\n1,"x\n' + "2,y\n" * 1000 + '"\n')


cell = st.text(' ,;\t"\\\r\naé1', max_size=5) | st.sampled_from(["NA", '"NA"'])


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(cell, cell), max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([None, "backslash"]),
    st.integers(1, 40),
)
def test_any_text_comes_back_wherever_batches_end(read, rows, mark, end, quoting, escape, size):
    lines, rows = [], [(f"r{number}", *row) for number, row in enumerate(rows)]
    for row in [("id", "b", "c"), *rows]:
        style = {"escapechar": "\\", "doublequote": False} if escape else {}
        csv.writer(out := io.StringIO(), delimiter=mark, quoting=quoting, **style).writerow(row)
        lines.append(out.getvalue().removesuffix("\r\n") + end)
    with (
        mock.patch.object(text, "BLOCK_BYTES", size),
        mock.patch.object(csv_cells, "BATCH_CHARS", size),
        mock.patch.object(tables, "KEPT_BYTES_MAX", size % 2 << 30),
    ):
        table = read("".join(lines), text=True, escape=escape)
        places = [table.place(number) for number in range(len(rows))]
    assert [tuple(row.values()) for row in table.records] == rows
    above = ["".join(lines[: number + 1]) for number in range(len(rows))]
    assert places == [f"line {len(each.splitlines()) + 1}" for each in above]


@pytest.mark.parametrize("late", ["7", "", "NA"])
def test_a_column_whose_first_values_all_differ_may_later_repeat_or_lack_one(read, late):
    content = "n,word\n" + "".join(f"{n},w{n}\n" for n in range(300)) + f"{late},w7\n"
    assert read(content).values == {
        "n": [*range(300), 7 if late == "7" else None],
        "word": [*(f"w{n}" for n in range(300)), "w7"],
    }
    with pytest.raises(InvalidError, match=r"line 303: .*'seven'"):
        read(content + "seven,w7\n" * 2, schema="n int")
