"""Counting tokens over workers that are threads."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from meshes import on_mesh

from tensorkiln.data.vocabulary.arrays import places_in
from tensorkiln.train.setup.adapting import token_counts
from tensorkiln.train.setup.adapting.token_counts import TokenCounts


@pytest.mark.parametrize("is_text", [True, False])
@settings(max_examples=8)
@given(workers=st.integers(1, 3), limit=st.none() | st.integers(1, 40), seed=st.integers(0, 99))
def test_the_ranking_does_not_depend_on_the_workers(is_text, workers, limit, seed):
    rng = np.random.default_rng(seed)
    rows = rng.zipf(1.3, (60, 3)) % 50 - 9
    rows = np.char.encode(rows.astype(str)).astype(object) if is_text else rows
    skipped, shares = rows[0, :1].tolist(), np.split(rows, np.sort(rng.integers(61, size=workers - 1)))

    def work(mesh):
        counts = TokenCounts(mesh, is_text, counts_rows=True)
        for chunk in np.array_split(shares[mesh.rank], 3):
            counts.add(chunk)
        counts.merge_across_workers()
        return counts.ranking([*skipped, None], limit)

    counted = Counter(rows.ravel().tolist())
    expected = sorted(counted.keys() - set(skipped), key=lambda token: (counted[token], token))[::-1][:limit]
    idf = [math.log(1 + 60 / (1 + (rows == token).any(1).sum())) for token in expected]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_counts, "_WAITING_TOKENS", 20)
        for future in on_mesh(workers, work):
            assert future.result().tokens.to_pylist() == expected
            assert future.result().idf() == pytest.approx(idf)


@given(*[st.lists(st.integers(0, 9), unique=True)] * 2)
def test_tokens_are_found_whether_or_not_they_kept_their_places(among, tokens):
    places = places_in(pa.array(among, pa.int64()), pa.array(tokens, pa.int64()))
    assert places.tolist() == [among.index(token) if token in among else -1 for token in tokens]
