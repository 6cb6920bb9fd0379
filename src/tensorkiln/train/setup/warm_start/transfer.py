"""Starts a model from another run's weights, vocabularies and statistics."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tensorkiln.data.columns.nesting import listed
from tensorkiln.data.vocabulary.arrays import ABSENT, places_in
from tensorkiln.errors import ModelError
from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.model.keras_hooks import LOOKUPS
from tensorkiln.model.layers import finalise, set_table, table_layers, table_of
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.model.lora import adapter_names, with_adapters_placed
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.model.weights import shape_of, weight_names, write
from tensorkiln.storage.table_rows import MovedRows
from tensorkiln.train.setup.adapting.adapt import finish_afresh, finish_lookup, reserved_tokens
from tensorkiln.train.setup.warm_start.continued import ContinuedVocabulary
from tensorkiln.train.setup.warm_start.lookup_uses import LookupUses, RowRange, TableUse
from tensorkiln.train.setup.warm_start.vocabularies import (
    FRESH,
    keeps_indices,
    source_indices,
    source_rows,
)
from tensorkiln.train.tables.transfer import DealtRows

Table = Mapping[str, Any]


class WarmStart:
    """Is called in this order: `finish` for each adapted layer, `make_room`, `copy_weights`, `remembered`."""

    def __init__(self, model: Any, old: Snapshot) -> None:
        self._model, self._old = model, old
        self._unclaimed = [table for table in old.tables if "lora" not in table]
        self._tables: dict[int, Table | None] = {}
        self._continued: dict[int, ContinuedVocabulary] = {}

    def finish(self, layer: Any, total: Any) -> None:
        """Gives an adapted layer what the old weights were trained on, so the layers after it see that too."""
        before = self._before(layer)
        if isinstance(layer, LOOKUPS) and before:
            continued = ContinuedVocabulary(layer, before, total.ranking(reserved_tokens(layer)))
            self._continued[id(layer)] = continued
            # No token gives up its index until it is known which weights that index selects from.
            continued.set(layer.get_config()["max_tokens"], evicts=False)
        elif before and len(before["boundaries"]) == layer.num_bins - 1:
            set_table(layer, before)
        else:
            finish_afresh(layer, total)
        if isinstance(layer, keras.layers.Normalization):
            stored, names = dict(zip(self._old.names, self._old.weights, strict=True)), self._names()
            values = [stored.get(names[id(weight)]) for weight in layer.weights]
            if all(map(_fits, values, layer.weights)):
                layer.set_weights(values)
                layer.finalize_state()

    def make_room(self, uses: LookupUses) -> None:
        """Cuts each vocabulary to what its weights hold, and lets new tokens take the places of old ones."""
        shapes = {name: each.shape for name, each in zip(self._old.names, self._old.weights, strict=True)}
        names = self._names()
        for layer in [layer for layer in table_layers(self._model) if id(layer) in self._continued]:
            readers, config = uses.readers_of(layer), layer.get_config()
            tables = [each for each in readers if isinstance(each.layer, keras.layers.Embedding)]
            limits = [size for lookup, _, size in uses.limits if lookup is layer]
            limits += [each.layer.input_dim for each in tables]
            limit = min(filter(None, [config["max_tokens"], *limits]), default=None)
            if not uses.owns_its_rows(layer):
                self._continued[id(layer)].set(limit, evicts=False)
            elif len(tables) == len(readers) and not any(
                shapes.get(names[id(each.weights[0])], ())[1:] == each.weights[0].shape[1:] for each in tables
            ):
                # No trained row comes with the old tokens, and a random one is worse than the unknown's.
                finish_lookup(layer, self._continued.pop(id(layer)).ranking)
            else:
                self._continued[id(layer)].set(limit, evicts=True)

    def copy_weights(self, uses: LookupUses) -> str:
        """Copies the weights that match by name and shape, with each row at its token. Returns a report."""
        model, names = self._model, weight_names(self._model)
        stored, fates = with_adapters_placed(self._old, model)
        now = {id(layer): table_of(layer) for layer in table_layers(model)}
        notes = [self._change(layer, now[id(layer)], uses) for layer in table_layers(model)]
        adapters = adapter_names(names)
        copied, fresh = set(), []
        for name, weight in zip(names, model.weights, strict=True):
            values = stored.get(name)
            readers = [each for each in uses.readers if any(weight is own for own in each.weights)]
            if values is not None and any(block.lookup for each in readers for block in each.blocks):
                values = self._by_token(weight, values, readers, now)
            if _fits(values, weight):
                write([weight], [values])
                copied.add(name)
                del stored[name]
            else:
                fresh.append(name)
        if not copied:
            raise ModelError(
                f"No weight of `warm_start` matches this model by name and shape: it has "
                f"{listed(self._old.names, 8)}, and the model {listed(names, 8)}. Give the layers the same names."
            )
        by_name = dict(zip(names, model.weights, strict=True))
        for base, (down, up) in adapters.items():
            # A new adapter must add nothing to the weight that was copied.
            if base in copied and up not in copied and by_name[down].numpy().any():
                by_name[up].assign(np.zeros(by_name[up].shape))
        finalise(model)
        notes += self._lora_notes({base: fate for base, fate in fates.items() if base in copied})
        notes += [f"These start afresh: {listed(fresh)}."] if fresh else []
        notes += [f"These of the old run's found no place: {listed(stored)}."] if stored else []
        return " ".join(
            filter(None, [f"Warm start: {len(copied)} of {len(names)} weights were copied.", *notes])
        )

    def remembered(self, layer: Any) -> dict[str, Any]:
        """Returns, for the next warm start, how many runs in a row have lacked each of the layer's tokens."""
        continued = self._continued.pop(id(layer), None)
        return {"absences": continued.absences} if continued else {}

    def _names(self) -> dict[int, str]:
        return dict(zip(map(id, self._model.weights), weight_names(self._model), strict=True))

    def _before(self, wanted: Any) -> Table | None:
        """Finds the old table of the layer's name or, failing that, the next of its kind whose name is gone."""
        layers = table_layers(self._model)
        names = {layer.name for layer in layers}
        for layer in layers:
            if id(layer) not in self._tables:
                alike = [table for table in self._unclaimed if _suits(table, layer)]
                named = [table for table in alike if table["layer"] == layer.name]
                found = next(iter(named or [table for table in alike if table["layer"] not in names]), None)
                self._tables[id(layer)] = found
                self._unclaimed = [table for table in self._unclaimed if table is not found]
        return self._tables.get(id(wanted))

    def _change(self, layer: Any, now: Table, uses: LookupUses) -> str:
        """Describes how the layer's table differs from the old one, and refuses what weights cannot follow."""
        before = self._before(layer)
        if before is None:
            return ""
        if "boundaries" in now:
            is_same = before["boundaries"] == now["boundaries"]
            return "" if is_same else f"Layer {layer.name!r} has other bins than the weights were trained on."
        config = layer.get_config()
        is_open = config["output_mode"] != "int" and not config["pad_to_max_tokens"]
        is_resized = is_open and len(now["tokens"]) != before.get("width", len(before["tokens"]))
        if id(layer) not in uses.followed and (is_resized or not keeps_indices(before, now)):
            raise _refusal(layer, "not all that its output feeds can be traced to a row for each token")
        then, tokens = before["tokens"].array, now["tokens"].array
        kept = int((places_in(then, tokens) != ABSENT).sum())
        note = f"{kept:,} ids kept, {len(tokens) - kept:,} added, {len(then) - kept:,} dropped"
        if (continued := self._continued.get(id(layer))) and continued.unplaced:
            note += f", and no room for {continued.unplaced:,} new ones"
        return f"Layer {layer.name!r}: {note}."

    def _by_token(self, weight: Any, values: Any, readers: list[TableUse], now: Mapping[int, Table]) -> Any:
        """Moves each row of the old values to its token's new index. None if the rows cannot be told apart."""
        layer, shape = readers[0].layer, shape_of(weight)
        axis = 0 if isinstance(layer, keras.layers.Embedding) else max(len(shape) - 2, 0)
        others = [[size for n, size in enumerate(each) if n != axis] for each in (values.shape, shape)]
        if len(values.shape) != len(shape) or others[0] != others[1] or not _has_same_units(values, weight):
            return None
        lookups = [block.lookup for each in readers for block in each.blocks if block.lookup]
        for lookup in lookups:
            if self._before(lookup) is None and values.shape == shape:
                raise _refusal(lookup, f"`warm_start` has {layer.name!r}, but no vocabulary for it")
        found = [self._sources(each.blocks, values.shape[axis], now) for each in readers]
        sources = found[0]
        if any(each is None for each in found) or sources is None:
            return None
        if any(not np.array_equal(each, sources) for each in found if each is not None):
            for lookup in lookups:
                if not keeps_indices(self._tables[id(lookup)] or {}, now[id(lookup)]):
                    raise _refusal(lookup, f"it shares {layer.name!r} with other values")
            sources = np.where(np.arange(len(sources)) < values.shape[axis], np.arange(len(sources)), FRESH)
        if layer_of(weight):
            if isinstance(values, DealtRows):  # the chief moves them before it deals them
                return DealtRows(MovedRows(values.stored, sources), values.mesh)
            return MovedRows(LocalRows.whole(values), sources)
        result, values = np.array(weight.numpy()), np.asarray(values)
        rows = np.moveaxis(result, axis, 0)
        is_scale = isinstance(layer, keras.layers.Normalization)
        if is_scale or weight.name.startswith("lora_"):
            rows[:] = 0  # a new token gets neither the others' tuning, nor the new data's statistics
        rows[sources != FRESH] = np.moveaxis(values, axis, 0)[sources[sources != FRESH]]
        if is_scale and weight.name == "variance":
            rows[(rows == 0) & self._are_new(readers[0].blocks, now)] = 1
        return result

    def _sources(self, blocks: list[RowRange], old_rows: int, now: Mapping[int, Table]) -> np.ndarray | None:
        """For each row of a weight, its row in the old one, or FRESH. None if the old one is laid out otherwise."""
        parts, offset = [], 0
        for lookup, size, encoder in blocks:
            before = self._before(lookup) if lookup else {}
            if before is None:
                return None
            old_size, own = old_rows if lookup and len(blocks) == 1 else size, np.arange(size, dtype=np.int32)
            if lookup:
                if encoder is lookup:
                    is_padded = lookup.get_config()["pad_to_max_tokens"]
                    old_size = before.get("width", old_size if is_padded else len(before["tokens"]))
                elif encoder:
                    old_size = before.get("encodings", {}).get(encoder.name, old_size)
                own = source_rows(before, now[id(lookup)], old_size, size)
            parts.append(np.where(own == FRESH, FRESH, own + offset))
            offset += old_size
        return np.concatenate(parts) if offset == old_rows else None

    def _are_new(self, blocks: list[RowRange], now: Mapping[int, Table]) -> np.ndarray:
        """For each row of a weight, whether it stands for a token that the old run did not know."""
        parts = [np.zeros(block.size, bool) for block in blocks]
        for part, (lookup, size, _) in zip(parts, blocks, strict=True):
            if lookup:
                is_new = source_indices(self._tables[id(lookup)] or {}, now[id(lookup)])[:size] == FRESH
                part[: len(is_new)] = is_new
        return np.concatenate(parts)

    def _lora_notes(self, fates: Mapping[str, str]) -> list[str]:
        recorded = {table.get("lora") for table in self._old.tables}
        folded = [base for base, fate in fates.items() if fate == "merged"]
        guessed = [base for base in folded if base not in recorded]
        notes = [f"The LoRA adapters of {listed(folded)} were merged into them."] if folded else []
        if guessed:
            notes.append(
                f"The old run does not record lora_alpha for {listed(guessed)}, so its rank was taken."
            )
        return notes


def _fits(values: Any, weight: Any) -> bool:
    return values is not None and values.shape == shape_of(weight) and _has_same_units(values, weight)


def _has_same_units(values: Any, weight: Any) -> bool:
    """A quantised weight has the same name and shape as another, but other units."""
    return ("int" in str(values.dtype)) == ("int" in str(weight.dtype))


def _suits(table: Table, layer: Any) -> bool:
    if isinstance(layer, keras.layers.Discretization) or "boundaries" in table:
        return isinstance(layer, keras.layers.Discretization) and "boundaries" in table
    return table["tokens"].is_text != isinstance(layer, keras.layers.IntegerLookup)


def _refusal(layer: Any, reason: str) -> ModelError:
    return ModelError(
        f"The vocabulary of layer {layer.name!r} differs from that of `warm_start`, and the weights cannot "
        f"follow the tokens because {reason}. Give the layer the old vocabulary, or leave it to `fit` with the "
        "old special tokens and a fixed width (pad_to_max_tokens), or drop `warm_start`."
    )
