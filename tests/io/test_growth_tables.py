import numpy as np
import pytest

from difftumor import InputError
from difftumor.io.growth_tables import read_growth_table


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "sizes.csv").write_text(text.replace(" / ", "\n"))
        return read_growth_table(tmp_path / "sizes.csv", **options)

    return read_text


def test_a_nonmem_table_gives_observations_doses_and_covariates(read_text):
    table = read_text(
        "ID,TIME,DV,AMT,ADDL,II,RATE,CMT,EVID,MDV,CENS,LIMIT,WT"
        " / 1,7,50,.,.,.,.,2,0,0,1,5,21.5 / 1,0,0,25,2,3,50,1,1,1,0,.,21.5"
        " / 1,0,120,.,.,.,.,2,0,0,0,.,21.5 / 1,0,125,.,.,.,.,2,0,0,0,.,21.5"
        " / 1,7,0,10,.,.,.,1,1,1,0,.,21.5 / 1,9,77,.,.,.,.,2,0,1,0,.,21.5"
        " / 1,12,2000,.,.,.,.,2,0,0,-1,.,21.5 / 2,0,.,25,.,.,.,1,1,1,0,.,19"
    )
    np.testing.assert_array_equal(
        table.observations[["day", "volume", "censoring", "limit"]],
        [[0, 120, 0, np.nan], [0, 125, 0, np.nan], [7, 50, -1, 5], [12, 2000, 1, np.nan]],
    )
    assert table.doses.to_numpy().tolist() == [
        ["1", 0, 25, 0.5, 1, True],
        ["1", 3, 25, 0.5, 1, False],
        ["1", 6, 25, 0.5, 1, False],
        ["1", 7, 10, 0, 1, False],
        ["2", 0, 25, 0, 1, False],
    ]
    assert table.covariates.to_dict() == {"WT": {"1": 21.5, "2": 19}}


def test_intervals_and_rates_are_in_the_unit_of_the_time(read_text):
    doses = read_text("ID,TIME (h),DV,AMT,ADDL,II,RATE / 1,0,9,,,, / 1,24,0,12,1,48,2").doses
    assert doses[["day", "duration"]].to_numpy().tolist() == [[1, 0.25], [3, 0.25]]


def test_a_type_of_observation_must_be_selected_and_keeps_the_doses(read_text):
    text = "ID;TIME;Y;YTYPE;DOSE / 1;0;100;1;. / 1;1;.;.;25 / 1;2;0,3;2;. / 1;4;130;1;."
    with pytest.raises(InputError, match=r"'1', '2'.*--where YTYPE=1"):
        read_text(text)
    table = read_text(text, where={"YTYPE": 1})
    assert list(table.observations["volume"]) == [100, 130] and list(table.doses["day"]) == [1]


def test_a_dose_in_every_row_is_a_covariate(read_text):
    table = read_text("Patient,Dose,Week,SLD (mm) / A,10,0,52 / A,10,6,<5 / B,0,0,40 / B,0,6,>90")
    assert table.doses.empty and table.covariates["Dose"].to_dict() == {"A": 10, "B": 0}
    assert table.unit == "mm" and list(table.observations["day"]) == [0, 42, 0, 42]
    assert list(table.observations["censoring"]) == [0, -1, 0, 1]


def test_each_tumor_is_a_subject_with_a_unique_name(read_text):
    table = read_text("Arm,ID,Side,0,7 / A,1,L,5,6 / A,1,R,5,7 / B,1,L,5,8")
    assert list(table.covariates.index) == ["1 / A / L", "1 / A / R", "1 / B / L"]
    assert list(table.observations["arm"]) == list("AAAABB")


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("SS", 1, r"steady state \(SS\)"),
        ("EVID", 4, "resets the subject"),
        ("EVID", 0, "EVID is not 1"),
        ("RATE", -2, "modelled rate"),
        ("ADDL", 3, "needs an interval"),
        ("OCC", 2, "second occasion"),
    ],
)
def test_an_unsupported_feature_is_rejected_by_name(read_text, column, value, message):
    with pytest.raises(InputError, match=f"row 3, column '.*{message}"):
        read_text(f"ID,TIME,DV,AMT,{column} / 1,0,100,.,0 / 1,1,.,25,{value}")


def test_the_public_monolix_table_is_read_as_it_stands(data):
    table = read_growth_table(data / "growth/erlotinib_gefitinib.csv", where={"DRUGCAT": "0,1"})
    assert (len(table.covariates), len(table.observations)) == (32, 424)
    assert table.doses["subject"].nunique() == 24
