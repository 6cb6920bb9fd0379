"""Keeps a row's result from depending on the lengths of the other lists in its batch.

Where the model is not shown to ignore a column's padding, that column gets one length for every step. If training
never pads it, it gets none, and rows are evaluated at their own lengths, as `predict` scores them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.data.convert import ColumnSpec, Shape
from tensorkiln.data.nesting import listed
from tensorkiln.data.profile import Profile
from tensorkiln.errors import DataError
from tensorkiln.model.analysis.verdict import judge_function
from tensorkiln.model.graphs import tensor_spec
from tensorkiln.model.recipe import Recipe, feature_key, label_key
from tensorkiln.model.weights import has_own_train_step, read, write
from tensorkiln.train.feed import Feed
from tensorkiln.train.wired import WiredModel

Lengths = dict[str, Shape]
_WIDTHS = (*range(1, 17), 32, 64, 128, 256)


def fix_lengths(
    wired: WiredModel,
    feed: Feed,
    validation: Sequence[Feed],
    stored: Mapping[str, Sequence[int]],
    say: Callable[[str], None],
) -> None:
    """Chooses the lengths for `fit`, and gives them to the feeds and the recipe. Every worker calls this.

    `stored` are those of the run that is resumed. They grow only if the data now has longer lists.
    """
    specs = _open_specs(wired.recipe)
    lengths: Lengths = {
        key: _widest(spec, [stored[key]])
        for key, spec in specs.items()
        if len(stored.get(key, ())) == len(spec.shape)
    }
    feeds = [each for each in (feed, *validation) if each.pads_lists]
    if not lengths and not any(_varying(specs, each.profile) for each in feeds):
        return
    unproven = feed.ring.gather(_unproven(wired))[0]
    if unproven and feed.is_endless and feed.pads_lists and unproven.keys() & _varying(specs, feed.profile):
        raise DataError(
            f"{_finding(specs, unproven)} So every step needs one length, but {feed.name} repeats for ever, and its "
            "longest list cannot be found. Drop .repeat(), give the input a fixed length and pass `pad`, or mask "
            "the padding, e.g. with Embedding(mask_zero=True)."
        )
    if lengths or (unproven and feed.pads_lists):
        profiles = [each.whole_profile() for each in feeds if not each.is_endless]
        longest = {key: _widest(spec, [_longest(spec, p) for p in profiles]) for key, spec in specs.items()}
        varying = _varying(specs, profiles[0]) if feed.pads_lists and not feed.is_endless else []
        chosen = _in_step([key for key in varying if key in unproven], {key: longest[key] for key in varying})
        lengths = {
            key: _widest(spec, [longest[key], lengths.get(key, longest[key])])
            for key, spec in specs.items()
            if key in chosen or key in lengths
        }
    wired.recipe = dataclasses.replace(wired.recipe, lengths=lengths)
    feed.pad_to(lengths)
    for each in validation:
        _keep_apart(wired, each, unproven)
    if lengths and unproven:
        shown = {specs[key].column: _open_sizes(specs[key], shape) for key, shape in lengths.items()}
        sizes = ", ".join(f"{name!r} to {' x '.join(map(str, shape))}" for name, shape in shown.items())
        say(f"{_finding(specs, unproven)} So every step pads {sizes}.")


def apply_lengths(wired: WiredModel, feed: Feed, trained: Recipe) -> None:
    """Gives `evaluate` the lengths of training. Every worker calls this."""
    specs, known = _open_specs(wired.recipe), dict(trained.lengths)
    # A label under another name takes the length of the one that it stands for.
    for output, group in wired.recipe.labels.items():
        for new, old in zip(group, trained.labels.get(output, ()), strict=False):
            if label_key(old) in trained.lengths:
                known[label_key(new)] = trained.lengths[label_key(old)]
    lengths = {key: known[key] for key, spec in specs.items() if len(known.get(key, ())) == len(spec.shape)}
    # A weight for each item that training did not have is as long as the labels.
    labels = [lengths.get(label_key(spec)) for group in wired.recipe.labels.values() for spec in group]
    if "weight" in specs and "weight" not in lengths and (shape := next(filter(None, labels), None)):
        lengths["weight"] = _widest(specs["weight"], [(*shape, 1)[: len(specs["weight"].shape)]])
    wired.recipe = dataclasses.replace(wired.recipe, lengths=lengths)
    may_differ = feed.pads_lists and _varying(specs, feed.profile)
    _keep_apart(wired, feed, feed.ring.gather(_unproven(wired))[0] if may_differ else {})


def _keep_apart(wired: WiredModel, feed: Feed, unproven: Mapping[str, str]) -> None:
    """Has the feed pad no `unproven` list beyond its fixed length for the sake of another row."""
    specs, lengths = _open_specs(wired.recipe), dict(wired.recipe.lengths)
    apart = [key for key in _varying(specs, feed.profile) if key in unproven and feed.pads_lists]
    if set(apart) - lengths.keys():
        width = feed.ring.gather(_least_width(wired, feed.sample()))[0]
        lengths = {key: tuple(size or width for size in spec.shape) for key, spec in specs.items()} | lengths
    feed.pad_to(lengths, apart)


def _unproven(wired: WiredModel) -> dict[str, str]:
    """The arrays whose padding may change the model's outputs or its loss, each with the reason."""
    model, asked = wired.model, _open_specs(wired.recipe)
    if has_own_train_step(model) or not wired.is_callable:
        return dict.fromkeys(asked, "it has its own train_step")

    def results(arrays: dict[str, Any]) -> dict[str, Any]:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(wired.data(arrays))
        loss = model.compute_loss(x, y, model(x, training=True), weight)
        outputs = tf.nest.flatten(wired.forward(arrays), expand_composites=True)
        return {"loss": loss} | {f"output {n}": each for n, each in enumerate(outputs) if each is not None}

    specs = {key: tensor_spec(spec) for key, spec in wired.recipe.specs.items()}
    pads = {key: spec.padding for key, spec in wired.recipe.specs.items() if spec.varies}
    try:
        padded = judge_function(results, specs, pads).padded
    except Exception:
        if not model.run_eagerly:
            raise
        return dict.fromkeys(asked, "it runs only eagerly")
    return {key: padded[key] for key in asked if key in padded}


def _least_width(wired: WiredModel, sample: Mapping[str, np.ndarray]) -> int:
    """The shortest lists that the model can take. A convolution needs as many items as its kernel has."""
    variables = wired.model.non_trainable_variables
    before = read(variables)
    try:
        for width in _WIDTHS if wired.is_callable else ():
            arrays = dict(sample)
            for key, spec in _open_specs(wired.recipe).items():
                for level, size in enumerate(wired.recipe.lengths.get(key, spec.shape)):
                    arrays[key] = arrays[key].take(np.arange(size or width), level + 1, mode="wrap")
            try:
                outputs = wired.forward({key: tf.constant(values) for key, values in arrays.items()})
            except (ValueError, tf.errors.OpError):
                continue
            tensors = [each for each in tf.nest.flatten(outputs, expand_composites=True) if each is not None]
            if all(tf.reduce_all(tf.math.is_finite(each)) for each in tensors if each.dtype.is_floating):
                return width
        return 1
    finally:
        write(variables, before)


def _in_step(chosen: list[str], longest: Mapping[str, Shape]) -> set[str]:
    """Adds the arrays that may have an item for each item of the chosen ones, and so must stay as long."""
    for key in chosen:
        sizes = set(longest[key])
        chosen.extend(other for other in longest if other not in chosen and sizes & set(longest[other]))
    return set(chosen)


def _open_specs(recipe: Recipe) -> dict[str, ColumnSpec]:
    """The arrays whose padding reaches the model."""
    exact = set(map(feature_key, recipe.exact))
    return {key: spec for key, spec in recipe.specs.items() if spec.varies and key not in exact}


def _varying(specs: Mapping[str, ColumnSpec], profile: Profile) -> list[str]:
    """The arrays whose lists may differ in length. A null may be a list of no items."""
    columns = {key: profile.columns[spec.column] for key, spec in specs.items()}
    return [key for key, column in columns.items() if column.nulls or None in column.shape]


def _longest(spec: ColumnSpec, profile: Profile) -> list[int]:
    found = [span[1] if span else 0 for span in profile.columns[spec.column].lengths]
    return (found + [0] * len(spec.shape))[: len(spec.shape)]


def _widest(spec: ColumnSpec, shapes: Sequence[Sequence[Any]]) -> Shape:
    return tuple(size or max([1, *(each[level] for each in shapes)]) for level, size in enumerate(spec.shape))


def _open_sizes(spec: ColumnSpec, shape: Shape) -> list[int | None]:
    return [size for size, stated in zip(shape, spec.shape, strict=True) if stated is None]


def _finding(specs: Mapping[str, ColumnSpec], unproven: Mapping[str, str]) -> str:
    columns = listed(dict.fromkeys(specs[key].column for key in unproven))
    return f"The padding of {columns} may change what the model computes: {next(iter(unproven.values()))}."
