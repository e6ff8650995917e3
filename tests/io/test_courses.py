import numpy as np
import pandas as pd
import pytest

from difftumor import InputError
from difftumor.io.courses import read_cohort

VOLUMES = pd.DataFrame(
    {"patient": [*"AAAAB"], "day": [0, 10, 17, 24, 3], "volume": [4.0, 8.0, 2.0, 0.0, 5.0]}
)
DOSES = pd.DataFrame({"patient": [*"AAAB"], "day": [10, 10.25, 17, 5], "dose": [2, 1.5, 2, 3]})


def test_days_count_from_the_first_fraction_and_start_at_the_last_scan_up_to_it():
    cohort = read_cohort(VOLUMES, DOSES)
    assert cohort.days[:, :3].tolist() == [[0, 7, 14], [-2, -2, -2]]
    assert cohort.counts.tolist() == [2, 0]
    assert cohort.relative[0, :2].tolist() == [0.25, 0]
    assert cohort.fraction_days[0, :3].tolist() == [0, 0.25, 7]
    assert cohort.doses.sum(1).tolist() == [5.5, 3]
    np.testing.assert_allclose(cohort.earlier_growth, [np.log(2) / 10, np.nan])


def test_dates_of_both_tables_share_one_origin():
    def dated(table):
        dates = pd.Timestamp("2024-02-20") + pd.to_timedelta(table["day"], "D")
        return table.drop(columns="day").assign(date=dates)

    by_day, by_date = read_cohort(VOLUMES, DOSES), read_cohort(dated(VOLUMES), dated(DOSES))
    np.testing.assert_array_equal(by_date.days, by_day.days)
    np.testing.assert_array_equal(by_date.fraction_days, by_day.fraction_days)


def test_a_timed_scan_comes_before_that_days_untimed_fraction():
    cohort = read_cohort(VOLUMES.assign(day=VOLUMES["day"] + 0.5), DOSES.drop(index=1))
    assert cohort.days[0, :3].tolist() == [0, 7, 14.5]


@pytest.mark.parametrize(
    ("text", "unit", "start"),
    [
        ("patient,day,volume\nA,0,4000\nA,7,3000", "table's unit", 4000),
        ("patient,day,volume (mm3)\nA,0,4000\nA,7,3000", "cm³", 4),
        ("patient,day,volume\nA,0,4000 mm3\nA,7,3 cc", "cm³", 4),
        ("Tumor volume (mm3),,\npatient,0,7\nA,4000,3000", "cm³", 4),
        ("patient,Day 0 L,Day 0 W,Day 7 L,Day 7 W\nA,20,10,10,10", "cm³", np.pi / 3),
    ],
)
def test_converted_volumes_are_labelled_with_their_unit(tmp_path, text, unit, start):
    (tmp_path / "volumes.csv").write_text(text)
    cohort = read_cohort(tmp_path / "volumes.csv")
    assert (cohort.unit, cohort.volumes[0, 0]) == (unit, pytest.approx(start))


def test_a_volume_below_a_limit_is_censored_until_it_is_hidden():
    cohort = read_cohort(VOLUMES.assign(volume=["4", "8", "<3", "BLQ", "5"]), DOSES)
    assert cohort.limits[0, :4].tolist() == [-np.inf, 3, 4, -np.inf]
    assert cohort.hide_scans(np.array([1, 0])).limits[0, :3].tolist() == [-np.inf, 3, -np.inf]


def test_scales_follow_the_unit_of_time_and_the_growth():
    table = pd.DataFrame({"id": [*"AABB"], "day": [0, 12] * 2, "volume": [1, np.exp(3)] * 2})
    assert read_cohort(table).compute_scales() == pytest.approx((4, np.exp(3)))
    assert read_cohort(table.assign(day=[0, 120] * 2, volume=1)).compute_scales() == (120, 1)


def test_a_slipped_decimal_point_is_pointed_out():
    assert not read_cohort(VOLUMES, DOSES).notes
    assert "'A' on day 7" in read_cohort(VOLUMES.replace(2.0, 72.0), DOSES).notes[0]


def test_tumors_of_one_patient_share_doses_and_are_left_out_together():
    nodes = pd.concat([VOLUMES.assign(lesion="primary"), VOLUMES[:3].assign(lesion="node")])
    cohort = read_cohort(nodes, DOSES)
    assert cohort.names.tolist() == ["A / node", "A / primary", "B / primary"]
    assert cohort.people.tolist() == [0, 0, 1]
    assert cohort.doses.sum(1).tolist() == [5.5, 5.5, 3]


@pytest.mark.parametrize(
    ("volumes", "doses", "message"),
    [
        (VOLUMES, DOSES[:3], "no doses for patient 'B'"),
        (VOLUMES[:4], DOSES, "row 3.*doses for an unknown patient: 'B'"),
        (VOLUMES, DOSES.assign(dose=200), "looks like cGy"),
        (VOLUMES, DOSES.assign(day=DOSES["day"] - 3), "'B' is 1 days after the first fraction"),
        (VOLUMES.replace(8.0, 0.0), DOSES, "'A' starts with a volume of 0"),
    ],
)
def test_the_command_refuses_tables_that_do_not_fit_together(
    cli, tmp_path, volumes, doses, message
):
    with pytest.raises(InputError, match=message):
        read_cohort(volumes, doses)
    volumes.to_csv(tmp_path / "v.csv", index=False)
    doses.to_csv(tmp_path / "d.csv", index=False)
    arguments = tmp_path / "v.csv", "--doses", tmp_path / "d.csv", "--out", tmp_path / "out"
    result = cli("radiotherapy", "backtest", *arguments)
    assert result.exit_code == 2 and ".csv" in result.stderr
    assert not (tmp_path / "out").exists()
