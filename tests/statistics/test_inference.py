"""Tests of means, adjusted p-values, sample sizes and dose–response."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from difftumor.statistics.dose_response import fit_dose_response
from difftumor.statistics.means import average_pairs, combine_means, divide_means
from difftumor.statistics.multiplicity import adjust_p_values
from difftumor.statistics.power import compute_power, find_group_size

DOSES = np.repeat([0, 1, 3, 10, 30, 100], 5)


@given(st.integers(0, 1000), st.integers(3, 9))
def test_intervals_end_where_welchs_test_turns(seed, count):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(5, 2, count), rng.normal(20, 1, 6)
    expected = stats.ttest_ind(a, b, equal_var=False)
    for estimate in combine_means([[*a, np.nan], b], [1, -1]), average_pairs(a[:, None] - b):
        assert estimate.get_interval(0.9)[1:] == pytest.approx(expected.confidence_interval(0.9))
        assert estimate.p_value == pytest.approx(expected.pvalue)
    for ratio in divide_means(a, b, 0.9)[1:]:
        assert stats.ttest_ind(a, ratio * b, equal_var=False).pvalue == pytest.approx(0.1, abs=0.03)


def test_a_sample_of_one_gives_no_test():
    estimate = combine_means([[1.0], [5.0, 6.0]], [1, -1])
    assert (estimate.value, estimate.p_value) == (-4.5, 1)
    assert np.isnan(estimate.get_interval(0.9)[1:]).all()


def test_holms_adjustment_by_hand():
    assert adjust_p_values([0.04, 0.01, 0.03], 1) == pytest.approx([0.06, 0.03, 0.06])
    assert adjust_p_values([0.04, 0.02], [4, 1]) == pytest.approx([0.05, 0.05])


def test_false_rejections_stay_at_alpha_beside_true_ones():
    p_values = np.random.default_rng(0).random((4000, 6)) * [0, 0, 1, 1, 1, 1]
    errors = [adjust_p_values(p, [9, 1, 4, 2, 1, 1])[2:].min() <= 0.05 for p in p_values]
    assert np.mean(errors) == pytest.approx(0.05, abs=0.01)


def test_power_matches_simulated_t_tests():
    a, b = np.random.default_rng(0).normal(size=(2, 20_000, 8))
    frequency = (stats.ttest_ind(a + 1.5, b, axis=1).pvalue < 0.01).mean()
    assert compute_power(1.5, 8, 0.01) == pytest.approx(frequency, abs=0.01)
    sizes = [find_group_size(effect, 0.05, 0.8) for effect in (50, 0.8, 0.5, 0.2, 1e-3)]
    assert sizes == [2, 26, 64, 394, None]


def compute_emax(doses, baseline, max_effect, hill, ed50):
    return baseline + max_effect * doses**hill / (doses**hill + ed50**hill)


def test_the_ed50_is_that_of_nonlinear_least_squares_and_its_interval_covers():
    responses = np.random.default_rng(0).normal(compute_emax(DOSES, 1, -2, 1.3, 6), 0.2, (200, 30))
    fits = [fit_dose_response(DOSES, y, 0.9) for y in responses]
    expected, _ = optimize.curve_fit(compute_emax, DOSES, responses[0], [1, -2, 1.3, 6])
    assert fits[0].ed50 == pytest.approx(expected[3], rel=0.03)
    assert fits[0].predict(DOSES) == pytest.approx(compute_emax(DOSES, *expected), abs=0.03)
    assert 0.85 <= np.mean([fit.lower < 6 < fit.upper for fit in fits]) <= 0.96


def test_a_response_that_does_not_saturate_sets_no_upper_bound():
    responses = np.random.default_rng(0).normal(DOSES / 100, 0.1)
    assert fit_dose_response(DOSES, responses, 0.9).upper == np.inf
