"""Gives an adapted lookup the old run's tokens in their places, and the new data's after them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.vocabulary.arrays import ABSENT, Tokens, places_in
from tensorkiln.data.vocabulary.tables import special_tokens
from tensorkiln.model.layers import set_table
from tensorkiln.model.vocabularies import encoded_array
from tensorkiln.train.setup.adapting.adapt import decoded, reserved_tokens
from tensorkiln.train.setup.adapting.token_counts import Ranking
from tensorkiln.train.setup.warm_start.vocabularies import FRESH, merged, source_indices


class ContinuedVocabulary:
    def __init__(self, layer: Any, before: Mapping[str, Any], ranking: Ranking) -> None:
        self._layer, self._before, self.ranking = layer, before, ranking
        old = encoded_array(layer, before["tokens"].array)
        self._absences = np.asarray(before.get("absences", np.zeros(len(old))), np.int32)
        """For each old token, the number of runs in a row that have lacked it."""
        reserved = pa.array([each for each in reserved_tokens(layer) if each is not None], old.type)
        if (is_reserved := pc.is_in(old, reserved).to_numpy(zero_copy_only=False)).any():
            old, self._absences = old.filter(~is_reserved), self._absences[~is_reserved]
        self._old, places = old, places_in(ranking.tokens, old)
        is_new = np.ones(len(ranking.tokens), bool)
        is_new[places[places != ABSENT]] = False
        self._places = np.concatenate([places, np.flatnonzero(is_new)], dtype=np.int32)
        """In the ranking, of the old tokens and then the new ones."""
        self._chosen = np.zeros(0, np.int64)

    def set(self, limit: int | None, evicts: bool) -> None:
        layer, special, old = self._layer, special_tokens(self._layer), len(self._old)
        room = None if limit is None else max(limit - len(special), 1)
        counts = np.append(self.ranking.counts, 0)[self._places]
        chosen = merged(counts, self._absences, room, evicts)
        if np.array_equal(chosen, self._chosen):
            return
        self._chosen, new = chosen, self.ranking.tokens.take(self._places[old:])
        known = pa.concat_arrays([self._old, new]) if len(new) else self._old
        is_prefix = chosen.max() < len(chosen)
        tokens = Tokens(special, decoded(layer, known[: len(chosen)] if is_prefix else known.take(chosen)))
        del counts, new, known  # the lookup's table is about to need their room
        table: dict[str, Any] = {"tokens": tokens, "special": len(special)}
        if layer.get_config()["output_mode"] == "tf_idf":
            idf = self.ranking.idf(self._places[chosen])
            table["idf"] = [float(np.mean(idf))] * len(special) + idf
            if "idf" in self._before:  # the weights were trained on these factors
                pairs = zip(source_indices(self._before, table), table["idf"], strict=True)
                table["idf"] = [own if at == FRESH else self._before["idf"][at] for at, own in pairs]
        set_table(layer, table)

    @property
    def unplaced(self) -> int:
        """The number of new tokens that found no room."""
        return len(self._places) - len(self._old) - int((self._chosen >= len(self._old)).sum())

    @property
    def absences(self) -> np.ndarray:
        """For each token that the layer has now, the number of runs in a row that have lacked it."""
        is_absent, absences = self._places[self._chosen] == ABSENT, np.zeros(len(self._chosen), np.int32)
        absences[is_absent] = self._absences[self._chosen[is_absent]] + 1
        return absences
