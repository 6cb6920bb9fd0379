"""Whatever the analysis claims of a generated graph must hold when the graph runs."""

import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf
from analysis_graphs import PADS, SPECS, Program

from tensorkiln.model.analysis.axes import ROWS, Entries, Length, entries_in, leaks_of, lengths_in
from tensorkiln.model.analysis.interpreter import Scope
from tensorkiln.model.analysis.nodes import Body
from tensorkiln.model.analysis.values import Kind
from tensorkiln.model.analysis.verdict import fed
from tensorkiln.model.graphs import trace

LENGTHS, WIDTH = (2, 4, 0, 1, 3), 4
PARTS = ([0, 1], [2], [3, 4])
STEPS = 8
# Optimising a graph would take longer than running it.
PLAIN = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)
PLAIN.graph_options.rewrite_options.disable_meta_optimizer = True
PLAIN.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0


def batch(seed, lengths):
    """Rows with lists of these lengths."""
    draw = np.random.default_rng(seed)

    def numbers(*shape):
        return (draw.uniform(0.2, 1.5, shape) * draw.choice([-1, 1], shape)).astype("float32")

    return [
        {"vector": numbers(3), "matrix": numbers(2, 3), "items": numbers(n), "events": numbers(n, 3)}
        for n in lengths
    ]


def stacked(rows, width):
    def padded(name, values):
        return np.pad(values, [(0, width - len(values)), (0, 0)][: values.ndim]) if name in PADS else values

    return {name: np.stack([padded(name, row[name]) for row in rows]) for name in SPECS}


class Generated:
    """A program's tensors, with what the analysis says of each."""

    def __init__(self, seed):
        def program(inputs):
            self.names = {name: tensor.name for name, tensor in inputs.items()}
            self.made = Program(seed, inputs).grow(STEPS)

        self.graph = trace(program, SPECS).graph
        given = {
            tensor: fed(name, SPECS[name].shape, tf.float32, PADS.get(name))
            for name, tensor in self.names.items()
        }
        self.scope = Scope(Body.traced(self.graph), given)
        self.rows = batch(seed, LENGTHS)

    def claims(self):
        """Each tensor of which something is proven: its step, its Value and a function that computes it."""
        with tf.Graph().as_default():
            tf.import_graph_def(self.graph.as_graph_def(), name="")
            with tf.compat.v1.Session(config=PLAIN) as session:
                for step, tensor in self.made:

                    def run(numbers, width=WIDTH, tensor=tensor):
                        arrays = stacked([self.rows[n] for n in numbers], width)
                        return session.run(tensor.name, {self.names[name]: arrays[name] for name in SPECS})

                    yield step, self.scope.value(tensor.name), run


def same(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    finite = np.isfinite(actual) & np.isfinite(expected)
    scale = max(1, np.abs(np.where(finite, expected, 0)).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4 * scale)


def unfolded(array, value, rows, width):
    """The array with an axis for each factor, and the factors. None if a length is known only to the graph."""
    factors, shape = [], []
    assert array.ndim == value.rank
    for axis, size in zip(value.shape, array.shape, strict=True):
        sizes = [
            f if isinstance(f, int) else rows if f == ROWS else width if f.symbol.origin else -1 for f in axis
        ]
        if sizes.count(-1) > 1 or any(isinstance(each.symbol, Entries) for each in lengths_in([axis])):
            return None
        rest = size // max(1, abs(int(np.prod(sizes))))
        sizes = [rest if each == -1 else each for each in sizes]
        assert np.prod(sizes) == size
        factors += axis
        shape += sizes
    return array.reshape(shape), factors


def real_items(array, factors, row, length):
    return array[tuple(row if f == ROWS else slice(length) if is_padded(f) else slice(None) for f in factors)]


def is_padded(factor):
    return isinstance(factor, Length) and factor.symbol.origin


def is_by_row(value) -> bool:
    """Whether the parts' tensors, joined along the first axis, give the batch's. Rows may differ in their share."""
    if value.kind is not Kind.ROWS or value.mixing or value.shape[0][:1] != (ROWS,):
        return False
    found = entries_in(value.axes)
    local = {symbol for symbol in leaks_of(value.axes, "") if symbol.is_local}
    return local <= {each for each in found if not each.is_distinct}


def check_rows(value, run, whole):
    """Each part of the batch gives its rows' share of the batch's result."""
    parts = [run(part) for part in PARTS]
    if is_by_row(value):
        return same(np.concatenate(parts), whole)
    if value.is_local:
        return None
    whole, factors = unfolded(whole, value, len(LENGTHS), WIDTH) or (None, None)
    if factors:
        pieces = [unfolded(each, value, len(part), WIDTH)[0] for each, part in zip(parts, PARTS, strict=True)]
        same(np.concatenate(pieces, factors.index(ROWS)), whole)


def check_parts(value, run, whole):
    results = [(len(part) / len(LENGTHS), run(part)) for part in PARTS]
    if value.kind is Kind.TOTAL:
        return same(sum(share**value.power * each for share, each in results), whole)
    for share, each in results:
        same(each, share**value.power * whole)


def check_padding(value, run, whole):
    """A row's real items are those that it has without padding, and the padding has the value that is claimed."""
    everyone = range(len(LENGTHS))
    if value.kind is not Kind.ROWS or not (found := unfolded(whole, value, len(LENGTHS), WIDTH)):
        if not any(is_padded(each) for each in lengths_in(value.axes)):
            same(run(everyone, WIDTH + 2), whole)
        return
    array, factors = found
    for row, length in enumerate(LENGTHS):
        alone, _ = unfolded(run([row], max(length, 1)), value, 1, max(length, 1))
        if not value.is_local:
            same(real_items(array, factors, row, length), real_items(alone, factors, 0, length))
        for axis, factor in enumerate(factors):
            if is_padded(factor) and isinstance(factor.fill, np.ndarray):
                index = [row if f == ROWS else slice(None) for f in factors]
                index[axis] = slice(length, None)
                same(array[tuple(index)], np.full_like(array[tuple(index)], factor.fill))


def leaks(value):
    found = [*value.leaks, *(symbol for each in lengths_in(value.axes) for symbol in each.symbol.leaks)]
    return any(symbol.is_padded for symbol in found)


def check(seed, tally):
    for step, value, run in Generated(seed).claims():
        try:
            whole = run(range(len(LENGTHS)))
            if value.mixing or value.axes is None or not np.isfinite(whole).all():
                tally["unproven"] += 1
                continue
            if value.kind is Kind.ROWS:
                check_rows(value, run, whole)
            elif not value.is_local:
                check_parts(value, run, whole)
            if not (is_leaking := leaks(value)):
                check_padding(value, run, whole)
        except tf.errors.OpError:  # open lengths that do not fit
            continue
        except AssertionError as error:
            raise AssertionError(f"Seed {seed}, step {step}: {value}") from error
        tally[value.kind] += 1
        tally[step] += 1
        tally["leaks"] += is_leaking


@pytest.mark.parametrize(
    "seeds",
    [
        range(60),
        *(
            pytest.param(range(a, b), marks=pytest.mark.slow)
            for a, b in itertools.pairwise(range(60, 1000, 180))
        ),
    ],
    ids=str,
)
def test_what_is_proven_holds_and_much_is_proven(seeds):
    tally = collections.Counter()
    for seed in seeds:
        check(seed, tally)
    count = len(seeds) * STEPS
    assert tally[Kind.ROWS] > 0.3 * count and tally["unproven"] > 0.1 * count
    assert tally[Kind.TOTAL] > 0.02 * count and 0.03 * count < tally["leaks"] < 0.3 * count
