"""Ids, rows and gradients between workers that are threads."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from meshes import on_mesh

from tensorkiln.layers.sharding import RowShare
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.train.tables.routing import Router
from tensorkiln.train.tables.transfer import DealtRows, fingerprint

SIZES, PADDING = [[5, 1], [40]], -1


@settings(max_examples=15)
@given(st.integers(1, 4), st.integers(0, 99))
def test_each_id_gets_its_row_and_crosses_once(workers, seed):
    def work(mesh):
        rng, router = np.random.default_rng([seed, mesh.rank]), Router(mesh, SIZES, PADDING)
        tables = [rng.integers(len(group), size=rng.integers(20)) for group in SIZES]
        ids = [rng.integers(-1, np.array(group)[own]) for group, own in zip(SIZES, tables, strict=True)]
        routes = router.route(ids, tables)
        asked, served = [each.asked for each in routes], [each.served for each in routes]
        rows = [
            (1000.0 * (np.arange(len(r.counts)) + 1).repeat(r.counts) + r.rows * workers + mesh.rank)[
                r.sources
            ]
            for r in routes
        ]
        fetched = router.swap(served, asked, rows, spare=1)
        for route, own, numbers, wanted in zip(routes, fetched, tables, ids, strict=True):
            expected = np.where(wanted == PADDING, 0, 1000.0 * (numbers + 1) + wanted)
            np.testing.assert_array_equal(own[route.positions], expected)
            assert len(set(own)) == len(own)
        for back, sent in zip(router.swap(asked, served, fetched), rows, strict=True):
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
