import datetime
import re
import zipfile

import openpyxl
import pytest

from difftumor import InputError
from difftumor.io.volumes import read_volumes

HEADER = ["Group", "Mouse", "Day 0", "Day 7"]
ROWS = [["Vehicle", "M1", 100, 250], ["Vehicle", "M2", 90, 240], ["Drug", "M3", 110, 120]]
EXPECTED = {"M1": [100, 250], "M2": [90, 240], "M3": [110, 120]}


def build_workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def read_book(tmp_path):
    def read_book(book, **options):
        book.save(tmp_path / "study.xlsx")
        return read_volumes(tmp_path / "study.xlsx", **options)

    return read_book


def get_volumes(volumes):
    return volumes.frame.groupby("subject")["volume"].agg(list).to_dict()


def test_a_sheet_is_selected_by_name_or_number_and_the_others_are_named(read_book):
    book = build_workbook({"Pilot": [HEADER, ROWS[0]], "Main": [HEADER, *ROWS]})
    with pytest.raises(InputError, match=r"'Pilot', 'Main' all look like the data.*--sheet"):
        read_book(book)
    for sheet in ("main", 2):
        volumes = read_book(book, sheet=sheet)
        assert get_volumes(volumes) == EXPECTED and "'Pilot'" in volumes.notes[0]
    with pytest.raises(InputError, match=r"no sheet 'Final'. Use one of: 'Pilot', 'Main'"):
        read_book(book, sheet="Final")


@pytest.mark.parametrize(
    "sheets",
    [
        {"Vehicle": [HEADER[1:], ROWS[0][1:], ROWS[1][1:]], "Drug": [HEADER[1:], ROWS[2][1:]]},
        {
            HEADER[index]: [["Group", "Mouse", "Volume"], *([*r[:2], r[index]] for r in ROWS)]
            for index in (2, 3)
        },
        {"Sizes": [row[1:] for row in (HEADER, *ROWS)], "Key": [r[:2] for r in (HEADER, *ROWS)]},
    ],
)
def test_sheets_per_arm_per_day_or_of_assignments_are_joined(read_book, sheets):
    volumes = read_book(build_workbook(sheets))
    assert get_volumes(volumes) == EXPECTED and set(volumes.frame["day"]) == {0, 7}
    assert volumes.frame.groupby("subject")["arm"].first().tolist() == [row[0] for row in ROWS]


def test_a_sheet_of_weights_joins_by_name(read_book):
    weights = [["Animal ID", "Day", "Value"], ["M3", 2, 19.5], ["M9", 2, 20]]
    volumes = read_book(build_workbook({"Body weight": weights, "Data": [HEADER, *ROWS]}))
    assert volumes.weights.to_numpy().tolist() == [["Drug", "M3", 2, 19.5]]
    assert "match no animal with a tumor: 'M9'" in " ".join(volumes.notes)


def test_merged_labels_hold_for_their_range_and_merged_values_do_not(read_book):
    rows = [["Days", "Vehicle", None, "Drug"], [None, "M1", "M2", "M3"], [0, 100, 90, 110]]
    book = build_workbook({"Data": [*rows, [7, 250, 240, 120], [9]]})
    for cell_range in ("A1:A2", "B1:C1", "D4:D5"):
        book["Data"].merge_cells(cell_range)
    assert get_volumes(read_book(book)) == EXPECTED


def test_hidden_and_struck_cells_are_read_with_a_caution(read_book):
    book = build_workbook({"Data": [HEADER, *ROWS]})
    book["Data"].row_dimensions[3].hidden = book["Data"].column_dimensions["D"].hidden = True
    book["Data"]["C4"].font = openpyxl.styles.Font(strike=True)
    volumes = read_book(book)
    marks = re.findall(r": the (.*?) is read", " ".join(volumes.cautions))
    assert get_volumes(volumes) == EXPECTED
    assert marks == ["hidden row 3", "struck through row 4", "hidden column 4"]


def test_times_are_read_as_displayed(read_book):
    rows = [["Mouse", "Time (h)", "Volume"], *(["M1", datetime.timedelta(d), 5] for d in (0, 4.25))]
    assert list(read_book(build_workbook({"Data": rows})).frame["day"]) == [0, 4.25]
    book = build_workbook({"Data": [["Mouse", 1, 2], ["M1", 5, 6]]})
    book["Data"]["B1"].number_format = book["Data"]["C1"].number_format = '"Week "0'
    assert list(read_book(book).frame["day"]) == [7, 14]


def test_a_formula_without_a_result_matters_only_where_it_is_read(read_book):
    book = build_workbook({"Data": [HEADER, *ROWS, [None, "Mean", "=1", "=2"]]})
    assert get_volumes(read_book(book)) == EXPECTED
    book["Data"]["D3"] = "=2*120"
    with pytest.raises(InputError, match="row 3, column 'Day 7': its formula was never calculated"):
        read_book(book)


def test_a_zero_beside_empty_calipers_is_no_measurement(read_book):
    rows = [["Mouse", "Day", "L", "W", "Volume"], [1, 0, 8, 5, 100], [1, 3, 0, 0, 0]]
    volumes = read_book(build_workbook({"Data": [*rows, [1, 7, None, None, 0]]}))
    assert list(volumes.frame["volume"]) == [100, 0] and "row 4" in volumes.notes[0]


def test_the_content_decides_the_format(tmp_path):
    def format_cell(cell):
        kind = f'"float" office:value="{cell}"' if isinstance(cell, int) else '"string"'
        return (
            f"<table:table-cell office:value-type={kind}><text:p>{cell}</text:p></table:table-cell>"
        )

    rows = "".join(
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>"
        for row in (HEADER, *ROWS)
    )
    with zipfile.ZipFile(tmp_path / "study.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
    lines = ("\t".join(map(str, row)) for row in (HEADER, *ROWS))
    (tmp_path / "text.xls").write_text("\n".join(lines))
    for name in ("study.ods", "text.xls"):
        assert get_volumes(read_volumes(tmp_path / name)) == EXPECTED


def test_another_code_page_gets_a_caution(tmp_path):
    (tmp_path / "v.csv").write_text("Group,Mouse,0,7\nКонтроль,1,5,6\n", "cp1251")
    assert "taken as windows-1252" in read_volumes(tmp_path / "v.csv").cautions[0]


def test_a_prism_table_loses_its_excluded_values(tmp_path):
    def write_table(y_format):
        (tmp_path / "study.pzfx").write_text(
            f'<GraphPadPrismFile xmlns="prism"><Table XFormat="numbers" YFormat="{y_format}">'
            "<Title>Data 1</Title><XColumn><Subcolumn><d>0.</d><d>7.</d></Subcolumn></XColumn>"
            "<YColumn><Title><B>Vehicle</B></Title><Subcolumn><d>100,5</d><d>250</d></Subcolumn>"
            '<Subcolumn><d>90</d><d Excluded="1">2400</d></Subcolumn></YColumn>'
            "<YColumn><Title>Drug</Title><Subcolumn/><Subcolumn><d/><d>120</d></Subcolumn>"
            "</YColumn></Table></GraphPadPrismFile>"
        )
        return tmp_path / "study.pzfx"

    volumes = read_volumes(write_table("replicates"))
    assert volumes.frame[["arm", "subject", "day", "volume"]].to_numpy().tolist() == [
        ["Drug", "2", 7, 120],
        ["Vehicle", "1", 0, 100.5],
        ["Vehicle", "1", 7, 250],
        ["Vehicle", "2", 0, 90],
    ]
    assert "'2400*' (row 2" in " ".join(volumes.notes)
    with pytest.raises(InputError, match="only means"):
        read_volumes(write_table("SD"))


def test_files_saved_by_prism_give_replicates_and_dates_but_no_means(data):
    def read_frame(name):
        return read_volumes(data / "prism" / f"{name}.pzfx").frame

    assert read_frame("x_y_rep").groupby("arm").size().to_dict() == {"Ya": 6, "Yb": 6, "Yc": 6}
    assert len(read_frame("x_y_with_strike")) == 15
    assert list(read_frame("x_date")["day"][:2]) == [0, 1910]
    with pytest.raises(InputError, match="only means"):
        read_frame("x_error_y_sdn")
