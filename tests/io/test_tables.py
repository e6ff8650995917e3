import datetime
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difftumor import InputError
from difftumor.io import cells, values
from difftumor.io.tables import TIME_NAMES, read_table

ROLES = {"subject": ["mouse"], "time": TIME_NAMES, "volume": ["tumor_volume"]}
CLEAN = "mouse,day,volume\nµ1,0,100.5\nµ1,3,1234.25\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="table.csv", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(folder / name, ROLES, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        "sep=;\nmouse;day;volume\nµ1;0;100,5\nµ1;3;1.234,25\n",
        'Study 7\nby A, B, C, D\n\nMouse,DAY,Tumor Volume (mm³)\nµ1,Day 0,100.5\nµ1,d3,"1,234.25"',
        "mouse|hours|volume\nµ1|0|1.005e2\nmouse|hours|volume\nµ1|72|1 234.25\n",
        "mouse,date,volume\nµ1,2024-02-27,100.5\nµ1,2024-03-01,1234.25\n",
        "mouse,date,volume\nµ1,27/02/2024,100.5\nµ1,01/03/2024,1234.25\n",
        "mouse,date,volume\nµ1,2/27/24,100.5\nµ1,3/1/24,1234.25\n",
        "mouse,date,volume\nµ1,01.03.2024,100.5\nµ1,04.03.2024,1234.25\n",
        "mouse,date,volume\nµ1,27-Feb-2024,100.5\nµ1,1 March 2024,1234.25\n",
        "mouse,date,volume\nµ1,45349,100.5\nµ1,45352,1234.25\n",
        "mouse,date,volume\nµ1,20240227,100.5\nµ1,20240301,1234.25\n",
        "mouse,week,volume\nµ1,Day 0,100.5\nµ1,72 h,１２３４．２５\n",
        "mouse,time (minutes),volume\nµ1,0,100.5\nµ1,4320,1234.25\n",
        "mouse,day (week 1),volume\nµ1,0,100.5\n\ufeffmouse,day (week 1),volume\nµ1,3,1234.25\x1a",
        'mouse,time,volume,note\n-,h,[mm3],\nµ1,0,100.5,"red,\nsore"\nµ1,72,1234.25,\n* by A. B.\n',
    ],
)
def test_files_as_people_save_them_give_the_same_values(read, content):
    table = read(content)
    assert list(table.text("subject")) == ["µ1", "µ1"]
    assert list(table.days()) == [0, 3]
    assert list(table.numbers("volume")) == [100.5, 1234.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (bytes(range(256)), "not a text file"),
        ("mouse,day,volume\n", "no data under it"),
        ("mouse,day,size\n1,0,5\n", "no column looks like the volume.*'size'"),
        ("mouse,day,date,volume\n1,0,0,5\n", "'day' and 'date' could both be the time"),
        ("day,volume,volume\n0,5,6\n", "could both be the volume"),
        ("Title\nday,volume\n0,5\n\n3,dead\n", "row 5, column 'volume': 'dead' is not a number"),
        ("day,volume\n0,inf\n", "'inf' is not a number"),
        ("day,volume\n,5\n", "row 2, column 'day': an empty cell"),
        ("day,volume\n0,5,25\n", "row 2: it has 3 cells"),
        ("day,volume,note\n0,5,\n3,5,25,\n", "row 3: it has 4 cells"),
        ('day,volume,note\n0,5,"big\n3,6,\n', "row 2: a quote .* is not closed"),
        ('day,volume,note\n0,5,x\n3,6,"\n4,7,"\n', "row 3: a quote .* is not closed"),
        ('day,volume\n0,"1,234"\n3,"2,345"\n', "decimal or thousands"),
        ("day,volume\n0,9.97e36\n", "is not a number"),
        ("time (Wochen),volume\n1,5\n", "unit 'Wochen' is unknown"),
        ("time,volume\nWeek 1,5\n2,6\n", "row 3.*has no unit"),
        ("day,volume\n1709251200,5\n", "over 100,000 days"),
        ("date,volume\n24-03-04,5\n24-03-07,6\n", "year, day or month first"),
        ("day volume\n0 5\n3 6 dead\n", "Separate them by commas"),
        ("day;volume\n0;980\n3;1.234\n", "row 3.*decimal or thousands"),
        ("date,volume\n01/02/2024,5\n04/02/2024,6\n", "day or month first"),
        ("date,volume\n2024-02-01,5\n2024-02-31,6\n", "row 3.*not a date"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(read, content, message):
    with pytest.raises(InputError, match=message):
        table = read(content, required=["time", "volume"])
        table.days(), table.numbers("volume")


@pytest.mark.parametrize("name", ["−", "Müller", "µ", "鼠"])
def test_valid_utf8_is_never_taken_for_another_encoding(read, name):
    assert list(read(f"mouse,day\n{name},0\n").text("subject")) == [name]


def test_the_user_can_choose_a_column(read):
    table = read("day,date,Size\n4,0,5\n", columns={"time": "day", "Volume": "size"})
    assert table.mapping == {"time": "day", "volume": "Size"}
    with pytest.raises(InputError, match="'dose' is no role"):
        read(CLEAN, columns={"dose": "day"})


def test_a_workbook_gives_its_data_sheet_with_dates_and_merged_labels(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes", "on", "the", "study"])
    sheet = book.create_sheet("data")
    dates = [datetime.date(2024, 2, 1), datetime.date(2024, 2, 4)]
    for row in (["Study"], [], ["Mouse", "Date", "Volume"], [7, dates[0], 1.234], [7, dates[1], 9]):
        sheet.append(row)
    sheet.merge_cells("A4:A5")
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx", ROLES)
    assert table.text("subject").to_dict() == {4: "7", 5: "7"}
    assert (list(table.days()), list(table.numbers("volume"))) == ([0, 3], [1.234, 9])
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="both look like the data"):
        read_table(tmp_path / "a.xlsx", ROLES)
    book.worksheets[-1].sheet_state = "hidden"
    sheet["XFD2000"].number_format = "0.0"
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx", ROLES).cells.equals(table.cells)
    sheet["C5"] = "=3*3"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(
        InputError, match="row 5, column 'Volume': its formula was never calculated"
    ):
        read_table(tmp_path / "a.xlsx", ROLES)


@pytest.mark.parametrize("line", ["\n", "," * 25])
def test_an_oversized_table_is_refused_before_it_is_split(read, line):
    content = (CLEAN + line * cells.MAX_ROWS).encode()
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit"):
        read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cells.MAX_BYTES + 4 * len(content)


def test_unreadable_and_oversized_files_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / "absent.csv", ROLES)
    for damaged in (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"<GraphPadPrismFile"):
        with pytest.raises(InputError, match="no readable xlsx, xls, ods or pzfx"):
            read(damaged + CLEAN.encode(), "a.xlsx")
    monkeypatch.setattr(cells, "MAX_ROWS", 200)
    with pytest.raises(InputError, match="limit of 200 rows"):
        read(CLEAN + "a,1,2\n" * 200)
    monkeypatch.setattr(cells, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(CLEAN * 100)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    with pytest.raises(InputError, match="unpacks to over"):
        read_table(tmp_path / "big.xlsx", ROLES)


NUMBERS = st.lists(st.floats(-1e7, 1e7, allow_subnormal=False), min_size=1, max_size=6)


@given(NUMBERS)
def test_a_data_frame_keeps_its_numbers(numbers):
    table = read_table(pd.DataFrame({"volume": numbers}), ROLES)
    assert list(table.numbers("volume")) == pytest.approx(numbers, rel=1e-12)


@given(NUMBERS, st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]), st.sampled_from([1, 2, 4]))
def test_numbers_are_read_in_every_convention(numbers, marks, decimals):
    style = str.maketrans({".": marks[0], ",": marks[1:]})
    text = pd.Series([f"{x:,.{decimals}f}".translate(style) for x in numbers])
    found, unclear = values.parse_numbers(text, ";", None)
    assert not unclear.any()
    assert list(found) == pytest.approx([round(x, decimals) for x in numbers])


@given(
    st.lists(
        st.dates(datetime.date(2000, 1, 1), datetime.date(2040, 1, 1)), min_size=1, max_size=5
    ),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%b %d, %Y", "%d-%b-%y"]),
)
def test_dates_are_read_right_or_called_unclear(dates, style):
    found, unclear = values.parse_dates(pd.Series([date.strftime(style) for date in dates]))
    assert unclear.any() or list(found.dt.date) == dates


@given(
    st.lists(
        st.tuples(
            st.text("aé€,;|\"' =<", min_size=1, max_size=5).map(lambda name: f"m{name}1"),
            st.integers(-50, 500),
            st.integers(0, 10**7).map(lambda hundredths: hundredths / 100),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(cells.SEPARATORS),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "Study 7, arm B\n\n"]),
)
def test_any_way_of_saving_keeps_every_value(read, rows, separator, mark, encoding, end, title):
    frame = pd.DataFrame(rows, columns=["mouse", "day", "volume"])
    text = frame.to_csv(index=False, sep=separator, decimal=mark, lineterminator=end)
    table = read((title + text).encode(encoding))
    assert list(table.text("subject")) == [" ".join(name.split()) for name in frame["mouse"]]
    assert list(table.days()) == list(frame["day"])
    assert list(table.numbers("volume")) == pytest.approx(list(frame["volume"]))


@given(st.text('0123456789.,;\t\n\r"-e/ aµ', max_size=40))
def test_any_text_is_read_or_refused_with_a_message(read, text):
    try:
        table = read("day,volume\n" + text, required=["time", "volume"])
        assert len(table.days()) == len(table.numbers("volume")) == len(table.cells)
    except InputError as error:
        assert "table.csv" in str(error)
