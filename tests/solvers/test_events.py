import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from difftumor.equations.solvers.events import solve_with_jumps

moments = st.lists(st.integers(0, 12).map(float), min_size=5, max_size=5).map(np.array)


@jax.jit
def decay_with_boluses(event_times, sizes, times):
    return solve_with_jumps(
        lambda y, wait: y * jnp.exp(-0.3 * wait),
        jnp.add,
        jnp.ones(()),
        0,
        event_times,
        sizes,
        times,
    )


@given(moments, moments, moments)
def test_jumps_in_any_order_add_up_and_follow_a_report_at_their_time(event_times, sizes, times):
    since = times[:, None] - event_times
    exact = np.exp(-0.3 * times) + (sizes * np.exp(-0.3 * since) * (since > 0)).sum(1)
    np.testing.assert_allclose(decay_with_boluses(event_times, sizes, times), exact, rtol=1e-12)


def test_a_time_before_the_start_is_nan():
    found = decay_with_boluses(np.arange(5.0), np.ones(5), np.arange(-1.0, 4))
    assert np.isnan(found).tolist() == [True, False, False, False, False]
