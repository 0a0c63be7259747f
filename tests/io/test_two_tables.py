import numpy as np
import pytest

import stgp
from stgp._io.sheet import Slide, read_sheet

COUNTS = "spot,MBP,NA,PLP1\n007,0,2,1200\nb,3,0,0\nc,0,0,0\n"
COORDINATES = "barcode,x,y,area\nc,5,6.5,3.5\n007,1.5,2003.25,1\nunused,0,0,0\nb,3.125,4000.5,2\n"
SHEET = "sample,path\n007,runs/a\nMüller 1,/data/b\n"

STYLES = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: '"' + text[:-1].replace(",", '","').replace("\n", '"\n"') + '"',
    "blank rows": lambda text: text.replace("\n", "\n,,,\n \n"),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "title": lambda text: "Slides of May,,,\n\n" + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "header case": lambda text: text.replace("x,y", "X,Y ").replace("sample,path", "Sample,PATH"),
}


def read(folder, counts=COUNTS, coordinates=COORDINATES):
    (folder / "counts.csv").write_bytes(counts.encode())
    (folder / "xy.csv").write_bytes(coordinates.encode())
    return stgp.read(folder / "counts.csv", coordinates=folder / "xy.csv")


def check(adata):
    assert list(adata.obs_names) == ["007", "b", "c"]
    assert list(adata.var_names) == ["MBP", "NA", "PLP1"]
    np.testing.assert_array_equal(adata.X.toarray(), [[0, 2, 1200], [3, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(adata.obsm["spatial"], [[1.5, 2003.25], [3.125, 4000.5], [5, 6.5]])
    np.testing.assert_array_equal(adata.obs["area"], [1, 2, 3.5])


@pytest.mark.parametrize("style", STYLES)
def test_tables_as_spreadsheets_save_them(tmp_path, style):
    check(read(tmp_path, STYLES[style](COUNTS), STYLES[style](COORDINATES)))


def test_genes_in_rows_as_r_writes_them(tmp_path):
    counts = '"007"\t"b"\t"c"\n"MBP"\t0\t3\t0\n"NA"\t2\t0\t0\n"PLP1"\t1.2e3\t0\t0\n'
    check(read(tmp_path, counts, COORDINATES.replace("barcode,", "").replace(",", "\t")))


def test_wide_table_with_tabs(tmp_path):
    genes = [f"gene{k}" for k in range(20_000)]
    adata = read(tmp_path, "\t".join(["", *genes]) + "\n" + "".join(s + "\t0\t1" * 10_000 + "\n" for s in "bc"))
    assert adata.shape == (2, 20_000)
    assert adata.X.nnz == 20_000


def test_third_axis_and_column_order(tmp_path):
    adata = read(tmp_path, coordinates="z,y,x,name\n3,2,1,007\n6,5,4,b\n9,8,7,c\n")
    np.testing.assert_array_equal(adata.obsm["spatial"], np.arange(1, 10).reshape(3, 3))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (COUNTS.replace("1200", "#REF!"), r"line 2, column 'PLP1': '#REF!' is not a finite number"),
        (COUNTS.replace("3,0,0", "3,,0"), "line 3, column 'NA': the number is missing"),
        (COUNTS.replace("1200", '"1,200"'), "'1,200' could hold decimals or thousands"),
        (COUNTS.replace(",", ";").replace("1200", "1.200"), r"'1\.200' could hold decimals or thousands"),
        (COUNTS.replace("1200", "1,200"), "line 2: expected 4 values and found 5"),
        ("spot,MBP,PLP1\nb,1,\nc,2,\n", "line 2, column 'PLP1': the number is missing"),
        (COUNTS[:-4], "line 4: expected 4 values and found 3.*truncated"),
        (COUNTS + "Total,3,2,1200\n", "line 5: 'Total' is a total"),
        (COUNTS + "d,1,1,1\n", "first 'd'.* no position"),
        (COUNTS + "b,1,1,1\n", "'b' more than once"),
        (COUNTS.partition("\n")[2], "no header above the row of '007'"),
        (COUNTS.replace("NA", ""), "no header above the row of '007'"),
        ("spot,MBP\nq,1\n", "Neither the rows"),
        ("spot,b,c\nb,1,2\nc,3,4\n", "Both the rows and the columns"),
        ("spot,MBP\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_bad_counts(tmp_path, counts, message):
    with pytest.raises(ValueError, match=message) as error:
        read(tmp_path, counts)
    assert "counts.csv" in str(error.value)


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        (COORDINATES.replace("6.5", "NaN"), "line 2, column 'y': 'NaN' is not a finite number"),
        (COORDINATES.replace("2003.25", '"2,003.25"'), "no thousands separator"),
        (COORDINATES.replace("2003.25", '"2,003"'), "has a comma, but .* has a decimal point"),
        (COORDINATES.replace("x,y", "a,b"), r"needs a header row with the columns \(x, y\)"),
        (COORDINATES.replace("area", "X"), "2 columns named 'x'"),
        ("x,y\n1,2\n", "no column of spot names"),
    ],
)
def test_bad_coordinates(tmp_path, coordinates, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, coordinates=coordinates)


def test_counts_need_coordinates(tmp_path):
    (tmp_path / "counts.csv").write_text(COUNTS)
    with pytest.raises(ValueError, match="needs a table of coordinates"):
        stgp.read(tmp_path / "counts.csv")


@pytest.mark.parametrize("style", STYLES)
def test_sheet_as_spreadsheets_save_it(tmp_path, style):
    (tmp_path / "s.csv").write_bytes(STYLES[style](SHEET).encode())
    expected = [Slide("007", tmp_path / "runs/a"), Slide("Müller 1", tmp_path / "/data/b")]
    assert read_sheet(tmp_path / "s.csv") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", (SHEET + "007,c\n").encode(), "line 4: the sample '007' is listed twice"),
        ("s.csv", (SHEET + "c,\n").encode(), "line 4: the path is missing"),
        ("s.csv", (SHEET + "c,runs/a,b\n").encode(), "line 4: expected 2 values and found 3"),
        ("s.csv", b"name,folder\na,b\n", r"\(sample, path\), and begins with 'name', 'folder'"),
        ("s.csv", SHEET.encode("cp1252"), "save it as 'CSV UTF-8'"),
        ("s.xlsx", b"PK", "is a workbook"),
    ],
)
def test_bad_sheets(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_sheet(tmp_path / name)
