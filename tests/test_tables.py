import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netsim.core.errors import InputError
from netsim.core.tables import read_table

CLEAN = "time,src,mean_rssi\n0.5,a,-70.25\n1,b,-1.125\n2e3,a,8\n"


def table(folder, content, expected=("a", "b"), name="t.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(folder / name, expected, **options)


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": 'time,src,mean_rssi\n"0,5",a,"-70,25"\n1,b,"-1,125"\n2e3,a,8\n',
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "header spelling": CLEAN.replace("time,src,mean_rssi", ' TIME ,"Src",Mean RSSI'),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": 'Trace "one, by time, src\n\n' + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators under the header": CLEAN.replace("\n", ",\n").replace("rssi,", "rssi"),
    "typeset": CLEAN.replace(",", ";").replace(".", ",").replace("-", "\u2212").replace("2e3", "2\u00a0000"),
    "no last line end": CLEAN.rstrip(),
    "index column": ",time,src,mean_rssi\n0,0.5,a,-70.25\n1,1,b,-1.125\n2,+2e3,a,8\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_alike(tmp_path, form):
    read = table(tmp_path, SAVED[form], ["time", "src", "mean_rssi"])
    assert len(read) == len(read.names) == 3
    assert read.numbers("time").tolist() == [0.5, 1, 2000]
    assert read.numbers("mean_rssi").tolist() == [-70.25, -1.125, 8]
    assert read.text("src").tolist() == ["a", "b", "a"]


def test_gzip_and_alternative_names(tmp_path):
    read = table(tmp_path, gzip.compress(CLEAN.encode()), ["rssi", "mean_rssi"], "t.csv.gz")
    assert "rssi" not in read and "Mean RSSI" in read
    with pytest.raises(InputError, match="cannot read"):
        table(tmp_path, gzip.compress(CLEAN.encode())[:30], name="t.csv.gz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,c\n1,2\n", "row 1: unknown column 'b'"),
        ("Title\n\na,b\n1,2\n\n3,\n", "row 6, column 'b': the cell is empty"),
        ("a,b\n1,2\n3,high\n", "row 3, column 'b': 'high' is not a number"),
        ('a,b\n"two\nlines",2\nx,y\n', "row 4, column 'b': 'y' is not"),
        ("a,b\n1,NaN\n", "row 2, column 'b': 'NaN' marks a missing value"),
        ("a,b\n1,2\n1,inf\n", "row 3, column 'b': 'inf' is not"),
        ("a,b\n1,1e999\n", "row 2, column 'b'"),
        ("a,b\n1,2\n1,2,5\n", "row 3: 3 cells"),
        ("a,b\n1,2\n1,2,5,6\n", "row 3: 4 cells"),
        ("a,b,c\n1,2,3\n2,3\n", "row 3, column 'c': the row ends"),
        ('a,b\n"x,1\ny,2\n', "row 2: a quote"),
        ('a,b\n"x,1\ny,2\n"z,3\n', "row 2: a quote"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row 4, column 'a'.*totals"),
        ("a,b,b\n1,2,3\n", "columns 2 and 3 are both named 'b'"),
        ("a;b\n1;1,234\n", "row 2, column 'b': '1,234' could mean 1.234 or 1234"),
        ("a;b\n1,5;1.234\n", "could mean"),
        ('a,b\n1.5,"1,234"\n', "could mean"),
        ("a;b\n1;2,5\n1;1.234\n", "row 3.*thousands marks"),
        ("a;b\n1;2.5\n1;3,5\n", "row 3.*'3,5' is not"),
        ("a,b\n", "no rows"),
        (" \n", "is empty"),
        ("a,b\n1,2\x003\n", "line 2: a NUL"),
        ("a,b\n\xe9,1\n".encode("latin-1"), "line 2: not UTF-8"),
    ],
)
def test_refusals_name_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        table(tmp_path, content).numbers("b")


@pytest.mark.parametrize(
    ("content", "decimal", "expected"),
    [
        ("a;b\n1;1,234\n", ",", [1.234]),
        ("a;b\n1;1,234\n1;1,234,567.5\n", ".", [1234, 1234567.5]),
        ("a;b\n1;1.234,5\n", ",", [1234.5]),
        ("a;b\n0,5;1,234\n", None, [1.234]),
        ("a,b\n1,1.234\n", None, [1.234]),
    ],
)
def test_the_option_or_another_column_settles_the_decimal_mark(tmp_path, content, decimal, expected):
    assert table(tmp_path, content, decimal=decimal).numbers("b").tolist() == expected


def test_categories_sort_as_numbers_or_as_text(tmp_path):
    read = table(tmp_path, f"a,b,c,d\n10,y,1,{2**60}\n9,x,2,{2**60 + 1}\n10.0,y,?,{2**60}\n")
    assert [part.tolist() for part in read.categories("a")] == [[9, 10], [1, 0, 1]]
    assert [part.tolist() for part in read.categories("b")] == [["x", "y"], [1, 0, 1]]
    assert read.categories("d")[1].tolist() == [0, 1, 0]
    with pytest.raises(InputError, match="row 4, column 'c'"):
        read.categories("c")


def test_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("netsim.core.content.MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        table(tmp_path, gzip.compress(b"a,b\n" + b"1,2\n" * 1000), name="t.gz")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(".,"))
def test_numbers_come_back_exactly(tmp_path_factory, values, mark):
    content = "a;b\n" + "".join(f"0.5;{value!r}\n" for value in values).replace(".", mark)
    assert table(tmp_path_factory.getbasetemp(), content).numbers("b").tolist() == values


def test_a_real_trace_with_a_json_first_line(shared_data):
    path = shared_data / "rssi" / "grenoble.k7.gz"
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()[2:]
    rssi = read_table(path, ["src", "dst", "mean_rssi"]).numbers("mean_rssi")
    np.testing.assert_array_equal(rssi, [float(line.split(",")[4]) for line in lines])
