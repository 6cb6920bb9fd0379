"""Holds a lookup's tokens in an Arrow array, since millions of Python strings take several times their size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MANY_TOKENS = 100_000
"""From this many on, a vocabulary is never made a list."""
ABSENT = -1
_HASHED_AT_ONCE = 1 << 21


class Tokens(Sequence[Any]):
    """The token of each index of a lookup: its mask and unknown tokens, and then strings or integers."""

    def __init__(self, special: Sequence[Any], array: pa.Array) -> None:
        self.special, self.array = list(special), array

    @classmethod
    def of(cls, tokens: Sequence[Any], special: int) -> "Tokens":
        is_text = not tokens or isinstance(tokens[-1], str)
        return cls(tokens[:special], pa.array(tokens[special:], pa.large_string() if is_text else pa.int64()))

    @classmethod
    def from_arrays(cls, special: Sequence[Any], arrays: Mapping[str, np.ndarray]) -> "Tokens":
        if "integers" in arrays:
            return cls(special, pa.array(arrays["integers"]))
        offsets, text = (pa.py_buffer(arrays[name]) for name in ("offsets", "text"))
        array = pa.LargeStringArray.from_buffers(len(arrays["offsets"]) - 1, offsets, text)
        array.validate(full=True)
        return cls(special, array)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns views: the integers, or the strings' UTF-8 end to end with their offsets."""
        if not self.is_text:
            return {"integers": self.array.to_numpy()}
        _, offsets, text = self.array.buffers()
        own = np.frombuffer(offsets, np.int64)[self.array.offset :][: len(self.array) + 1]
        return {"offsets": own, "text": np.frombuffer(text or b"", np.uint8)[: own[-1]]}

    @property
    def is_text(self) -> bool:
        return bool(self.array.type != pa.int64())

    def __len__(self) -> int:
        return len(self.special) + len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return iter([*self.special, *self.array.to_pylist()])

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tokens):
            return self.special == other.special and self.array.equals(other.array)
        return list(self) == other

    __hash__ = None  # type: ignore[assignment]


def places_in(among: pa.Array, tokens: pa.Array) -> np.ndarray:
    """Returns each token's place among others, or ABSENT. Neither array has a token twice."""
    # 32 bits, since several such arrays of a large vocabulary are alive at once.
    places, shared = np.full(len(tokens), ABSENT, np.int32), min(len(among), len(tokens))
    # A vocabulary that continues another has most tokens in their old places, and those need no hashing.
    is_kept = pc.equal(among[:shared], tokens[:shared]).to_numpy(zero_copy_only=False)
    np.copyto(places[:shared], np.arange(shared, dtype=np.int32), where=is_kept)
    is_open = places == ABSENT
    wanted = tokens if is_open.all() else tokens.filter(is_open)
    candidates = np.arange(len(among), dtype=np.int32)[
        np.append(~is_kept, np.ones(len(among) - shared, bool))
    ]
    found = np.full(len(wanted), ABSENT, np.int32)
    for first in range(0, len(candidates) if len(wanted) else 0, _HASHED_AT_ONCE):
        some = candidates[first : first + _HASHED_AT_ONCE]
        hits = pc.index_in(wanted, among.take(some)).fill_null(ABSENT).to_numpy()
        found[hits != ABSENT] = some[hits[hits != ABSENT]]
    places[is_open] = found
    return places
