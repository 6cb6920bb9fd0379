"""Ids, rows and gradients between workers that are threads."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from meshes import on_mesh

from tensorkiln.layers.sharding import RowShare
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.train.tables.routing import Router
from tensorkiln.train.tables.transfer import DealtRows, fingerprint

SIZES, LOOKUPS, PADDING = [[5, 1], [40]], [0, 2, 1, 0], -1


@settings(max_examples=15)
@given(st.integers(1, 4), st.integers(0, 99))
def test_each_id_gets_its_row_and_crosses_once(workers, seed):
    sizes = [size for group in SIZES for size in group]

    def work(mesh):
        rng = np.random.default_rng([seed, mesh.rank])
        ids = [rng.integers(-1, sizes[table], (rng.integers(9), 2)) for table in LOOKUPS]
        router = Router(mesh, SIZES, PADDING)
        route = router.route(LOOKUPS, ids)
        own = [1000.0 * (table + 1) + rows * workers + mesh.rank for table, rows in enumerate(route.rows)]
        served = [np.concatenate(own[:2])[route.sources[0]], own[2][route.sources[1]]]
        fetched = router.swap(route.served, route.asked, served, spare=1)
        for table, wanted, positions in zip(LOOKUPS, ids, route.positions, strict=True):
            expected = np.where(wanted == PADDING, 0, 1000.0 * (table + 1) + wanted)
            np.testing.assert_array_equal(fetched[table == 2][positions], expected)
        assert all(len(set(each)) == len(each) for each in fetched)
        for back, sent in zip(router.swap(route.asked, route.served, fetched), served, strict=True):
            np.testing.assert_array_equal(back, sent)

    for future in on_mesh(workers, work):
        future.result()


def test_a_table_is_dealt_by_row_and_keeps_its_fingerprint():
    table = np.random.default_rng(0).random((11, 3), np.float32)

    def prints(workers, whole):
        def work(mesh):
            share = LocalRows(whole.shape, whole.dtype, RowShare(mesh.rank, workers), None)
            own = share.on_disk(DealtRows(LocalRows.whole(whole), mesh))
            np.testing.assert_array_equal(own.at(0, own.count), whole[mesh.rank :: workers])
            return fingerprint(own, mesh)

        return {future.result() for future in on_mesh(workers, work)}

    assert len(prints(1, table) | prints(3, table)) == 1
    assert prints(2, table) != prints(2, table[::-1].copy())
