"""The ring, with a thread for each worker."""

import numpy as np
import pytest
from rings import on_ring

from tensorkiln.errors import PeerLostError, WorkerError


def arrays_of(rank):
    rng, shapes = np.random.default_rng(rank), [(), (0,), (1,), (3, 5), (8191,), (8193,), (700_001,)]
    values = [
        np.asarray(rng.normal(size=shape) * 100).astype(t) for shape in shapes for t in ("f4", "f8", "i8")
    ]
    return [*values, rng.normal(size=(6, 4)).T, rng.normal(size=9)[::2]]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_worker_gets_the_same_bits_of_the_sum(size):
    first, *others = (
        f.result() for f in on_ring(size, lambda ring: list(map(ring.sum, arrays_of(ring.rank))))
    )
    for total, *parts in zip(first, *map(arrays_of, range(size)), strict=True):
        np.testing.assert_allclose(total, np.asarray(sum(parts)), atol=1e-3, strict=True)
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_values_of_any_size_are_gathered_by_rank(size):
    futures = on_ring(
        size, lambda ring: (ring.gather(b"x" * 3_000_000 * ring.rank), ring.from_chief(ring.rank + 7))
    )
    for values, chiefs in (future.result() for future in futures):
        assert ([len(value) for value in values], chiefs) == ([3_000_000 * rank for rank in range(size)], 7)


def test_traffic_does_not_grow_with_the_ring():
    values = np.ones(100_000, np.float32)
    for future in on_ring(5, lambda ring: (ring.sum(values), ring.bytes_sent)):
        assert values.nbytes < future.result()[1] < 2 * values.nbytes


def test_workers_out_of_step_are_told():
    errors = [f.exception() for f in on_ring(2, lambda ring: ring.sum(np.ones(1 + ring.rank)))]
    assert all(errors)
    assert any(isinstance(error, WorkerError) and "out of step" in str(error) for error in errors)


def test_a_worker_that_leaves_ends_the_others():
    futures = on_ring(3, lambda ring: ring.rank and ring.sum(np.ones(100_000)))
    assert [type(future.exception()) for future in futures[1:]] == [PeerLostError] * 2
