import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difftumor import InputError
from difftumor.io.volumes import read_volumes


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "v.csv").write_text(text.replace(" / ", "\n"), "utf-8")
        return read_volumes(tmp_path / "v.csv", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "Group,Mouse,Day,Volume / A,2,0,100 / A,2,3,150.5 / A,10,0,80 / A,10,3,",
        "day,TV (cm³),animal ID,Treatment / 3,0.1505,2,A / 0,0.08,10,a / 0,0.1,2,A / 0,0.1,2,A",
        "arm,id,day,volume_ml / A,2,0,0.1 / A,2,3,0.1505 / A,10,0,0.08",
        "Group,Mouse,0,3 / A,2,100,150.5 / A,10,80,NA",
        "Study 4 /  / Group;Mouse;Day 0;Day 3;Notes / A;10;80;;ulcer / A;2;100;150,5;",
        "Group,Mouse,Volume day 0,Volume day 3 / A,2,100.000,150.500 / A,10,80.000,",
        "arm,id,day,volume / A,2,0,100 / A.,2.0,3,150.5 / Ａ,10,0,80",
        ",Group,Mouse,0,3 / 0,A,2,100,150.5 / 1,A,10,80,",
        "Group,ID,Species,0,3 / A,2,mouse,100,150.5 / A,10,mouse,80,dead",
        "Group,Mouse,Day-0,Day-3 / A,2,100,150.5 / ,10,80, / ,Std. Dev.,14, / Group mean,,90,",
        "Group,Mouse,Baseline,Day 3 / A,2,100,150.5 / A,10,80,#DIV/0!",
        "Group Mouse Day Volume / A 2 0 100 / A 2 3 150.5 / A 10 0 80",
        "Group\tMouse\tDay\tVolume / 1\tA\t2\t0\t100 / 2\tA\t2\t3\t150.5 / 3\tA\t10\t0\t80",
        "Group,Mouse,X0,X3 / A,2,100,150.5 / A,10,80,-",
        "Group,Mouse,Day 0 (cm3),Day 3 (cm3) / A,2,0.1,0.1505 / A,10,0.08,",
        "Group,Mouse,30/01/2024,02/02/2024 / A,2,100,150.5 / A,10,80,",
        "Group,Mouse,20240130,20240202 / A,2,100,150.5 / A,10,80,found dead",
        "Group,Mouse,0 h,72 (h) / A,2,100,150.5 / A,10,80,† /  / Note: 10 had an ulcer",
        "Tumor volume (cm³) / Group,Mouse,0,3 / A,2,0.1,0.1505 / A,10,0.08,",
        "Group,Mouse,Volume (ml), / ,,0,3 / A,2,0.1,0.1505 / A,10,0.08,",
        ",,Hours after treatment, / Group,Mouse,0,72 / A,2,100,150.5 / A,10,80,",
        "arm,id,0,3,Marker1 / A,2,100 mm3,0.1505 cm³,x / A,10,80µl,,y",
        "arm,id,time,volume / ,,(h),cm3 / A,2,0,0.1 / A,2,72,0.1505 / A\u200b,10,0,0.08",
    ],
)
def test_every_layout_gives_the_same_measurements(read, text):
    frame = read(text).frame
    assert frame[["arm", "subject", "day"]].to_numpy().tolist() == [
        ["A", "2", 0],
        ["A", "2", 3],
        ["A", "10", 0],
    ]
    assert list(frame["volume"]) == pytest.approx([100, 150.5, 80])


def test_calipers_give_an_ellipsoid_whichever_side_is_longer(read):
    frame = read("id,day,length (cm),width (mm) / 1,0,1,5 / 1,3,0.5,10 / 1,6,0,0 / 1,9,BLQ,").frame
    np.testing.assert_allclose(frame["volume"], [np.pi * 250 / 6] * 2 + [0, np.nan])
    assert list(frame["below"]) == [False, False, False, True]


@pytest.mark.parametrize(
    "text",
    [
        "id,Day 0 L,Day 0 W,Day 3 L,Day 3 W / 1,10,5,6,12",
        "id,L0,L3,W0,W3 / 1,10,12,5,6",
        "id,length_d0 (cm),width_d0,length_d3 (cm),width_d3 / 1,1,5,1.2,6",
        ",Day 0,,Day 3, / id,L,W,L,W / 1,10,5,12,6",
        "id,2024-01-30,,2024-02-02, / ,Length,Width,Length,Width / 1,10,5,12,6",
        ",Length (cm),,Width (cm), / id,0,3,0,3 / 1,1,1.2,0.5,0.6",
        "id,0,3,7 / 1,10x5,1.2 × 0.6 cm,dead",
        "id;day;size / 1;0;10,0*5 / 1;3;12mm x 6mm",
        "id,day,length,width,height / 1,0,10,10,2.5 / 1,3,12,9,4",
    ],
)
def test_every_layout_of_calipers_gives_the_same_volumes(read, text):
    found = read(text)
    assert list(found.frame["day"]) == [0, 3] and found.has_unit
    np.testing.assert_allclose(found.frame["volume"], np.pi / 6 * np.array([250, 432]))


@pytest.mark.parametrize(
    "text",
    [
        "id,Day 0 volume,Day 0 weight,Day 3 volume,Day 4 BW (g) / 1,100,20,150,21 g",
        ",Volume,,Body weight, / id,0,3,0,4 / 1,100,150,20,21",
    ],
)
def test_a_wide_table_keeps_weights_apart_from_volumes(read, text):
    found = read(text)
    assert found.frame[["day", "volume"]].to_numpy().tolist() == [[0, 100], [3, 150]]
    assert found.weights[["day", "weight"]].to_numpy().tolist() == [[0, 20], [4, 21]]


def test_a_sheet_of_mice_is_passed_over_but_a_second_of_measurements_is_refused(tmp_path):
    def save(other):
        with pd.ExcelWriter(tmp_path / "v.xlsx") as book:
            pd.DataFrame({"id": [1], "group": "A"} | other).to_excel(book, sheet_name="other")
            pd.DataFrame({"id": [1], 0: 5, 3: 6}).to_excel(book, sheet_name="tumors")
        return tmp_path / "v.xlsx"

    assert list(read_volumes(save({"sex": "F"})).frame["volume"]) == [5, 6]
    with pytest.raises(InputError, match="'other', 'tumors' all look like the data"):
        read_volumes(save({0: 20, 3: 21}))


def test_marks_zeros_and_empty_cells_stay_apart(read):
    found = read("id,0,1,2,3,4 / 1,0,<10,BLQ,,≤ 2.5 / 2,,,,,")
    np.testing.assert_equal(found.frame["volume"].to_numpy(), [0, 10, np.nan, 2.5])
    assert list(found.frame["below"]) == [False, True, True, True]
    assert "never measured: '2'" in found.notes[0] and "no volume" in found.notes[1]


def test_a_wide_table_may_have_weeks_and_thousands(read):
    frame = read('id,Week 0,Week 2 / 1,5.5,"1,200" / 2,7,1 300').frame
    assert (list(frame["day"]), list(frame["volume"])) == ([0, 14] * 2, [5.5, 1200, 7, 1300])


def test_weights_are_kept_per_mouse_even_without_a_volume(read):
    found = read("id,flank,day,volume,BW / 1,L,0,5,20 / 1,R,0,6,20 / 1,L,3,,19", unit="cm3")
    assert (list(found.weights["weight"]), list(found.frame["volume"])) == ([20, 19], [5, 6])


def test_conflicting_duplicates_are_refused_or_averaged(read):
    text = "id,day,volume / 1,0,10 / 1,3,7 / 1,0,20"
    with pytest.raises(InputError, match=r"row 4, column 'volume'.*first is in row 2"):
        read(text)
    assert list(read(text, duplicates="mean").frame["volume"]) == [15, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,0,3 / 1,5,6 / 2,5,-6", "row 3, column '3': '-6' is negative"),
        ("id,0,3 / 1,5,ND", "row 2, column '3': 'ND' is not a number"),
        ("id,day,volume / 1,Day-3,5", "minus sign or a hyphen"),
        ("id,L0,W0,L3 / 1,10,5,12", "column 'L3': an empty cell gives no width"),
        ("id,0,3 / 1,10x5,200", "column '3'.*gives no width"),
        ("Body weight (g) / id,0,3 / 1,20,21", "like the volume.*titled 'Body weight"),
        ("id,0,3 / 1,0.1 cc,150", "column '3': '150' has no unit"),
        ("id,day,length,width,height / 1,0,30,20,170", "column 'height': it does not fit"),
        ("id,0,,7 / 1,5,6,7", "column C.*day is unclear"),
        ("id,0,3,3 / 1,5,6,7", "second, different volume"),
        ("id,01/02/2024,04/02/2024 / 1,5,6", "row 1.*day or month first"),
        ("id,0,3,Day 7? / 1,5,6,7", "'Day 7\\?'.*day"),
        (
            "group,id,0,3 / A,1,5,6 / A,3,5,6 / ,2,5,6",
            "row 4, column 'group': an empty cell names no arm",
        ),
        ("id,day,length,width / 1,0,5,", "column 'width'.*Give all sides"),
        ("id,day,volume (in3) / 1,0,5", "unit 'in3' is unknown"),
        ("id,day,mass / 1,0,5", "no column looks like the volume"),
        ("id,day,volume / 1,0,", "holds no volume"),
    ],
)
def test_bad_cells_are_refused_with_row_and_column(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(*[st.none() | st.floats(0, 5000)] * 2, st.floats(0, 5000)), min_size=1, max_size=5
    ),
    st.randoms(),
)
def test_wide_and_shuffled_long_tables_agree(rows, random):
    wide = pd.DataFrame(rows, columns=[-2, 0, 7], dtype=float).rename_axis("mouse")
    long = wide.reset_index().melt("mouse", var_name="day", value_name="volume")
    long = long.iloc[random.sample(range(len(long)), len(long))]
    first, second = (read_volumes(t).frame[["subject", "day", "volume"]] for t in (wide, long))
    pd.testing.assert_frame_equal(first, second)
    assert first["volume"].sum() == pytest.approx(wide.sum().sum())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gdc0084_temozolomide", 1389),
        ("melanoma", 600),
        ("CR1197_wide", 379),
        ("pdxe_breast", 12717),
    ],
)
def test_public_tables_are_read_as_they_stand(data, name, count):
    assert len(read_volumes(data / "xenograft" / f"{name}.csv").frame) == count
