import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difftumor import InputError
from difftumor.io.doses import read_doses, read_schedules
from difftumor.io.volumes import read_volumes

START = pd.Timestamp("2024-03-01")


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "doses.csv").write_text(text.replace("|", "\n"))
        return tmp_path / "doses.csv"

    return write


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("patient,day,dose|A,14,1.8|A,15,1.8", {}),
        ("Course 1||Patient ID;Time;Dose (Gy)|a;15;1,8||A;14;1,8", {}),
        ("patient,day,dose,fractions|7,14,1.8,2|7.0,15,1.8,2", {}),
        ("ID,DoseTimes|A,14|A,15", {"gy": 1.8}),
        ("patient,day,dose (cGy)|A,14,180|A,15,180", {}),
        ("patient,day,Dose_cGy|A,14,180|A,15,180", {}),
        ("patient,day,dose|A,14,1.8 Gy|A,15,180cGy|A,16,0", {}),
        ("patient,day,dose|A,14,1.8|A,15,", {"gy": 1.8}),
        ("patient,hours,Gy|A,336,1.8|A,360,1.8", {}),
        ("patient,date,dose|A,15/03/2024,1.8|A,16/03/2024,1.8", {"start": START}),
        (
            "MRN,when,size|A,14,1.8|A,15,1.8",
            {"columns": {"subject": "MRN", "time": "when", "dose": "size"}},
        ),
    ],
)
def test_spellings_of_one_course(file, text, options):
    frame = read_doses(file(text), **options).frame
    assert frame["day"].tolist() == pytest.approx([14, 15])
    assert frame["dose"].tolist() == pytest.approx([1.8, 1.8])
    assert frame["owner"].nunique() == 1


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("patient,day,dose|A,0,2|A,1,200", {}, "row 3, column 'dose'.*looks like cGy"),
        ("patient,day|A,0", {"gy": 200}, "cGy, give --gy 2"),
        ("patient,day,dose|A,0,2|A,1,4|A,2,6|A,3,8|A,4,10", {}, "row 2.*running totals"),
        ("patient,day,dose,No. of fractions|A,0,2,30", {}, "a row of its own"),
        ("patient,day,dose|A,0,2|Total,0,2", {}, "row 3.*looks like a summary"),
        ("patient,day,dose|A,0,-2", {}, "negative"),
        ("patient,day,dose|A,0,1.8|A,1,", {}, "row 3.*states no dose"),
        ("patient,day,dose|A,0,0", {}, "every dose is 0"),
        ("patient,day,dose (mg)|A,0,2", {}, "unit 'mg' is unknown"),
        ("patient,day,delivered dose|A,0,3", {}, "'delivered dose'.*--column dose="),
        ("patient,day|A,0|,1", {}, "row 3.*names no patient"),
        ("patient,date|A,2024-03-15", {}, "fractions have dates and the scans have day numbers"),
        (
            "patient,day|A,3",
            {"start": START},
            "scans have dates and the fractions have day numbers",
        ),
    ],
)
def test_refusals_name_the_cause(file, text, options, message):
    with pytest.raises(InputError, match=message):
        read_doses(file(text), **options)


def test_two_fractions_on_one_date_both_count_and_assumptions_are_noted(file):
    read = read_doses(file("patient,day|A,3|A,3"))
    assert read.frame["dose"].tolist() == [2, 2]
    assert "2 Gy each" in read.notes[0] and "share their time" in read.notes[1]


@pytest.mark.parametrize("time", ["2024-03-15", "-1"])
def test_schedules_count_from_the_first_fraction(file, time):
    with pytest.raises(InputError, match="Count days from the first fraction"):
        read_schedules(file(f"schedule,time,dose|a,{time},2"))


@given(
    st.lists(st.tuples(st.sampled_from("AB"), st.integers(0, 400), st.integers(10, 39)), min_size=1)
)
def test_every_fraction_is_kept_in_order_of_time(rows):
    rows = [(patient, quarter / 4, dose / 10) for patient, quarter, dose in rows]
    frame = read_doses(pd.DataFrame(rows, columns=["patient", "day", "dose"])).frame
    assert sorted(frame[["owner", "day", "dose"]].itertuples(index=False, name=None)) == sorted(
        rows
    )
    assert frame["day"].is_monotonic_increasing


def test_scans_in_the_same_table_are_no_fractions(file):
    path = file("patient,day,volume,dose (Gy)|A,0,33,2|A,1,,1.8|A,7,31,")
    assert read_doses(path).frame["dose"].tolist() == [2, 1.8] and read_volumes(path).has_dose_rows
