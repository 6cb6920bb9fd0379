"""Keeps padding out of ragged inputs and counting layers, and refuses a model that would count or hash it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.data.convert import ColumnSpec
from tensorkiln.data.markers import MARKABLE
from tensorkiln.data.profile import Profile
from tensorkiln.errors import ModelError
from tensorkiln.model.counting import TOKEN_LOOKUPS, counts
from tensorkiln.model.inputs import Transform, assembler, declared_inputs
from tensorkiln.model.layers import all_layers
from tensorkiln.model.recipe import Input, Recipe, feature_key
from tensorkiln.train.probe import Spares, symbolically
from tensorkiln.train.setup.item_flow import (
    EncoderCall,
    Padding,
    PaddingFlow,
    Uses,
    masks,
    recording_encoders,
)
from tensorkiln.train.wired import WiredModel


@dataclasses.dataclass(frozen=True)
class Source:
    """What an input's source is made of."""

    reads: frozenset[str]
    padded_like: tuple[str, ...] | None
    """The padded columns whose items it has in line. None if a transform has rearranged them."""


def without_padding(
    model: Any,
    recipe: Recipe,
    sources: Mapping[str, Source],
    transform: Transform | None,
    profiles: Sequence[Profile],
    spares: Spares,
) -> Recipe:
    """The recipe with markers in the columns that need them."""
    declared = declared_inputs(model) or {}
    ragged = [each for each in recipe.inputs if getattr(declared.get(each.name), "ragged", False)]
    for each in ragged:
        recipe = _with_ragged(recipe, each, sources)
    exact = {each.name for each in ragged}
    if any(spec.pad is not None for spec in recipe.features.values()) and (transform or _may_encode(model)):
        look = _Look.at(model, recipe, transform, spares)
        for each in recipe.inputs:
            uses = look.uses(each)
            if uses and uses.is_counted and not uses.has_other_uses and _can_mark(recipe, each, sources):
                recipe = _marked(recipe, each, "counted", sources)
                exact |= set() if uses.is_measured else {each.name}
        look.refuse_read_padding(recipe, profiles)
    read = {
        column
        for each in recipe.inputs
        for source in each.sources
        for column in (sources[source].reads if each.name not in exact else ())
    }
    names = tuple(name for name, spec in recipe.features.items() if spec.marked and name not in read)
    return dataclasses.replace(recipe, exact=names)


def _with_ragged(recipe: Recipe, target: Input, sources: Mapping[str, Source]) -> Recipe:
    features = dict(recipe.features)
    for name in () if recipe.has_transform else target.sources:
        if (pad := features[name].pad) is not None and features[name].dtype not in MARKABLE:
            features[name] = dataclasses.replace(features[name], dtype="int64", pad=int(pad))
    recipe = dataclasses.replace(recipe, features=features)
    if not target.shape:
        return recipe
    if not _has_markable_columns(recipe, target, sources):
        raise ModelError(
            f"Input {target.name!r} has ragged=True, but `transform` does not make it item by item from lists of "
            "numbers or text, so their padding cannot be taken off. Move that step into the model."
        )
    return _marked(recipe, target, "ragged", sources)


def _has_markable_columns(recipe: Recipe, target: Input, sources: Mapping[str, Source]) -> bool:
    likes = [sources[name].padded_like for name in target.sources]
    return all(like is not None and all(recipe.features[c].dtype in MARKABLE for c in like) for like in likes)


def _can_mark(recipe: Recipe, target: Input, sources: Mapping[str, Source]) -> bool:
    is_padded = any(sources[name].padded_like for name in target.sources)
    return is_padded and _has_markable_columns(recipe, target, sources)


def _marked(recipe: Recipe, target: Input, lists: Any, sources: Mapping[str, Source]) -> Recipe:
    likes = tuple(sources[name].padded_like or () for name in target.sources)
    changed = dataclasses.replace(target, lists=lists, padded_like=likes)
    marked = {c: dataclasses.replace(recipe.features[c], marked=True) for like in likes for c in like}
    inputs = tuple(changed if each.name == target.name else each for each in recipe.inputs)
    return dataclasses.replace(recipe, inputs=inputs, features={**recipe.features, **marked})


def _may_encode(model: Any) -> bool:
    """A layer that is not built may yet make others."""

    def encodes(layer: Any) -> bool:
        is_text = (
            isinstance(layer, keras.layers.TextVectorization) and layer.get_config()["output_mode"] != "int"
        )
        return is_text or counts(layer) or isinstance(layer, keras.layers.Hashing) or not layer.built

    return any(map(encodes, all_layers(model)))


@dataclasses.dataclass
class _Look:
    """One trace of all that a run does with its columns. It is cut short if the model only runs eagerly."""

    model: Any
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    calls: list[EncoderCall] = dataclasses.field(default_factory=list)
    results: list[Any] | None = None

    @classmethod
    def at(cls, model: Any, recipe: Recipe, transform: Transform | None, spares: Spares) -> "_Look":
        looks: list[_Look] = []

        def run(model: Any, arrays: dict[str, Any]) -> None:
            look = cls(model, {name: arrays[feature_key(name)] for name in recipe.features})
            looks.append(look)

            def assemble(columns: dict[str, Any]) -> list[Any]:
                tensors = list(map(tf.identity, assembler(recipe, transform)(columns)))
                look.inputs = {each.name: tensor for each, tensor in zip(recipe.inputs, tensors, strict=True)}
                return tensors

            with recording_encoders() as look.calls:
                wired = WiredModel(model, recipe, assemble)
                results = list(_results(wired, wired.data(arrays)))
            look.results = tf.nest.flatten(results, expand_composites=True)

        is_ready = all(layer.built for layer in all_layers(model)) and not _own_methods(model)
        if not (is_ready and symbolically(lambda arrays: run(model, arrays), recipe.specs, None)):
            spares.trace(run, recipe.specs)
        return max(reversed(looks), key=lambda look: (look.results is not None, len(look.calls)))

    def uses(self, target: Input) -> Uses | None:
        if self.results is None or target.lists == "ragged":
            return None
        results = {each.op for each in self.results if tf.is_symbolic_tensor(each)}
        return Uses(self.inputs[target.name], self.calls, results, set(map(id, all_layers(self.model))))

    def refuse_read_padding(self, recipe: Recipe, profiles: Sequence[Profile]) -> None:
        sources = {self.columns[name].op: _padding(spec, profiles) for name, spec in recipe.features.items()}
        sources |= {self.inputs[each.name].op: None for each in recipe.inputs if each.lists == "counted"}
        flow = PaddingFlow(sources, self.calls)
        for call in self.calls:
            is_hashing = isinstance(call.layer, keras.layers.Hashing)
            padding = flow.of(call.given) if is_hashing or counts(call.layer) else None
            if not padding:
                continue
            # In the counting modes, Hashing counts its mask too.
            is_masked = masks(call.layer, padding) and not (is_hashing and counts(call.layer))
            if not is_masked:
                raise ModelError(_refusal(call.layer, padding))


def _own_methods(model: Any) -> bool:
    names = ("train_step", "test_step", "compute_loss", "compute_metrics")
    return any(
        getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name) for name in names
    )


def _results(wired: WiredModel, data: Any) -> Iterator[Any]:
    model, x = wired.model, keras.utils.unpack_x_y_sample_weight(data)[0]
    if wired.is_callable:
        yield from (model(x, training=training) for training in (False, True))
    if _own_methods(model):
        yield model.train_step(data)
        if wired.is_callable and (model.loss or type(model).train_step is keras.Model.train_step):
            yield model.test_step(data)


def _padding(spec: ColumnSpec, profiles: Sequence[Profile]) -> Padding | None:
    """None if no row of these data sets is padded."""
    columns = [each.columns[spec.column] for each in profiles if spec.column in each.columns]

    def is_short(shape: Sequence[int | None]) -> bool:
        return None in shape or any(
            (have or 0) < (size or 0) for have, size in zip(shape, spec.shape, strict=False)
        )

    if spec.pad is None or not any(column.nulls or is_short(column.shape) for column in columns):
        return None
    spans = [column.lengths[0] if column.lengths and not column.nulls else None for column in columns]
    return Padding(spec.column, spec.pad, min(span[0] if span else 0 for span in spans))


def _refusal(layer: Any, padding: Padding) -> str:
    column = padding.column
    value = "<the value that the padding has there>" if padding.value is None else repr(padding.value)
    start = f"{type(layer).__name__} layer {layer.name!r}"
    if not counts(layer):
        return (
            f"{start} would hash the padding of column {column!r} as if it were an item. Give it "
            f"mask_value={value}, and the Embedding after it mask_zero=True. If an item can have that value, "
            "choose another with `pad`. Or give the input ragged=True."
        )
    mask = f"Give it mask_token={value}. Or f" if isinstance(layer, TOKEN_LOOKUPS) else "F"
    return (
        f"{start} would count the padding of column {column!r}. {mask}eed it from an input that nothing but "
        f"lookups, Hashing and counting layers read, of type string, int32, int64 or float32 (a column can feed "
        f"two: features={{'a': {column!r}, 'b': {column!r}}}), or from one with ragged=True."
    )
