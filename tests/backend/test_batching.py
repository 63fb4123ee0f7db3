import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayesview.backend import batching, device


def _sum_scaled(factor, rows):
    return factor * rows.sum(0)


@pytest.mark.parametrize("count", [1, 7, 8, 9, 300, 1025])
@pytest.mark.parametrize("multiplier", [1, 4])
def test_maps_accept_any_row_count_on_any_device(rng, monkeypatch, count, multiplier):
    monkeypatch.setattr(device, "get_batch_multiplier", lambda: multiplier)
    rows = rng.standard_normal((count, 3))
    assert batching.map_batches(_sum_scaled, 8, rows, shared=(2.0,)) == pytest.approx(2 * rows.sum(1))
    assert batching.map_padded_batches(np.negative, 8, rows) == pytest.approx(-rows)


@pytest.mark.parametrize("active_fraction", [0, 0.3, 1])
def test_update_rows_changes_each_active_row_once(rng, active_fraction):
    is_active = rng.random(21) < active_fraction
    update = jax.jit(
        lambda mask: batching.update_rows(lambda rows, index: rows + index, jnp.ones(21), mask, 4)
    )
    np.testing.assert_array_equal(update(is_active), 1 + np.arange(21) * is_active)


@pytest.mark.parametrize(("count", "size"), [(0, 3), (5, 0), (10, 3), (100, 64)])
def test_slices_cover_the_range_once(count, size):
    for split in (batching.split_range, batching.split_range_evenly):
        parts = [range(count)[rows] for rows in split(count, size)]
        assert [index for part in parts for index in part] == list(range(count))
        assert all(len(part) <= max(size, 1) for part in parts)
