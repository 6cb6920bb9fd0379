"""Which tokens get a place in a continued vocabulary, and whose rows they take."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.data.vocabulary.arrays import Tokens
from tensorkiln.train.setup.warm_start.vocabularies import FRESH, merged, source_indices


@given(
    st.lists(st.integers(0, 12), unique=True),
    st.dictionaries(st.integers(0, 12), st.integers(1, 4)),
    st.integers(1, 12),
)
def test_the_rule_for_a_full_vocabulary(old, counts, room):
    absences = {token: token % 3 for token in old}
    known = list(dict.fromkeys([*old, *counts]))
    given = np.int64([counts.get(token, 0) for token in known]), np.int64(list(absences.values()))
    tokens = [known[number] for number in merged(*given, room, evicts=True)]
    assert len(set(tokens)) == len(tokens) == min(room, len({*old, *counts}))
    assert all(tokens[index] == token for index, token in enumerate(old[:room]) if token in tokens)

    def worth(token):
        return (counts[token], token in old) if token in counts else (0, -absences[token])

    assert all(worth(lost) <= worth(kept) for lost in {*old, *counts} - set(tokens) for kept in tokens)


def test_unknown_tokens_keep_their_rows_only_where_their_hash_does():
    def table(buckets):
        return {"tokens": Tokens.of(["", *["[UNK]"] * buckets, "a"], 1 + buckets)}

    assert source_indices(table(2), table(4)).tolist() == [0, 1, 2, 1, 2, 3]
    assert source_indices(table(2), table(3)).tolist() == [0, FRESH, FRESH, FRESH, 3]
