"""Seeded programs from a grammar of TensorFlow's operations, for checking what the analysis says of them.

A program's pool starts with its inputs. Each step applies an operation to tensors of the pool, along any axis,
and adds the result. Many steps mix rows or read padding, and the analysis must tell which.
"""

import random

import numpy as np
import tensorflow as tf

SPECS = {
    "vector": tf.TensorSpec((None, 3)),
    "matrix": tf.TensorSpec((None, 2, 3)),
    "items": tf.TensorSpec((None, None)),
    "events": tf.TensorSpec((None, None, 3)),
}
"""A row's `items` and `events` are equally long, and padded with zeros."""
PADS = {"items": 0.0, "events": 0.0}
STEPS = []


class Program:
    def __init__(self, seed, inputs):
        self.draw, self.inputs, self.pool = random.Random(seed), inputs, list(inputs.values())
        self.pick = self.draw.choice

    def grow(self, steps):
        """Gives each new tensor with the name of its step."""
        made = []
        while len(made) < steps:
            step = self.pick(STEPS)
            try:
                result = step(self, self.tensor())
            except (ValueError, TypeError, IndexError):  # the shapes do not fit
                continue
            if result.shape.rank is not None and result.shape.rank < 5 and 0 not in result.shape:
                self.pool.append(result)
                made.append((step.__name__, result))
        return made

    def tensor(self):
        return self.pick(self.pool[-3:] if self.draw.random() < 0.4 else self.pool)

    def like(self, x):
        """A tensor that is likely to fit `x`."""
        return self.pick([each for each in self.pool if each.shape.as_list() == x.shape.as_list()] or [x])

    def axis(self, x, extra=0):
        rank = x.shape.rank + extra
        return self.pick([*range(rank), *range(1, rank), *range(1, rank), -1])

    def axes(self, x):
        return self.pick([None, [self.axis(x)], [self.axis(x)], list(range(1, x.shape.rank))])

    def size(self):
        x = self.tensor()
        return tf.shape(x)[self.axis(x)]

    def constant(self, *shape):
        return tf.constant(np.random.default_rng(self.draw.randrange(99)).normal(size=shape), tf.float32)

    def mask(self, x):
        """Whether each item is real, lined up with the first axes of `x`."""
        mask = tf.not_equal(self.inputs["items"], 0.0)
        return mask[(..., *[None] * (x.shape.rank - 2))]

    def lengths(self):
        return tf.math.count_nonzero(self.inputs["items"], 1, dtype=tf.int32)

    def inner(self, x):
        """One more step, for the body of a function. What it makes must not outlive the body."""
        return self.pick([unary, scan, softmax, centre, reverse, masked])(self, x)


def step(function):
    """Adds a step to the grammar. One that is added twice is drawn twice as often."""
    STEPS.append(function)
    return function


@step
def unary(p, x):
    return p.pick([tf.tanh, tf.cos, tf.square, tf.negative, tf.nn.relu, tf.ones_like, lambda v: v + 1])(x)


@step
def binary(p, x):
    other = p.pick([p.like(x), p.like(x), p.tensor(), p.constant(), p.constant(3)])
    return p.pick([tf.add, tf.subtract, tf.multiply, tf.maximum, lambda a, b: a / (1 + b * b)])(x, other)


@step
def scale(p, x):
    size = tf.cast(p.pick([p.size, lambda: tf.size(x), lambda: p.size() * p.size()])(), tf.float32)
    return p.pick([tf.multiply, tf.math.divide_no_nan, tf.add])(x, size)


@step
def reduce(p, x):
    kind = p.pick(
        [tf.reduce_sum, tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod]
    )
    return kind(x, p.axes(x), keepdims=p.pick([True, False]))


@step
def total(p, x):
    return p.pick([tf.reduce_sum, tf.reduce_mean])(x, p.pick([None, 0]))


@step
def centre(p, x):
    return x - tf.reduce_mean(x, p.axes(x), keepdims=True)


@step
def transpose(p, x):
    return tf.transpose(x, p.draw.sample(range(x.shape.rank), x.shape.rank))


@step
def expand(p, x):
    return tf.expand_dims(x, p.axis(x, 1))


@step
def reshape(p, x):
    shape = tf.shape(x)
    sizes = p.draw.sample([shape[n] for n in range(x.shape.rank)], x.shape.rank)
    wanted = p.pick(
        [[-1], [shape[0], -1], [-1, shape[-1]], [-1, shape[0]], sizes, tf.shape(p.tensor()), [-1, 3]]
    )
    return tf.reshape(x, wanted)


@step
def cut(p, x):
    parts = [
        0,
        -1,
        1,
        slice(1, None),
        slice(None, -1),
        slice(None, 1),
        slice(None, None, -1),
        slice(None, None, 2),
    ]
    part = p.pick([*parts, slice(None, p.size())])
    return x[(*[slice(None)] * (p.axis(x) % x.shape.rank), part)] if x.shape.rank else x


@step
def join(p, x):
    return p.pick([tf.concat, tf.stack])([x, p.like(x)], p.axis(x))


@step
def repeat(p, x):
    if p.pick([True, False]):
        return tf.broadcast_to(x, tf.shape(p.tensor()))
    return tf.tile(x, [p.pick([1, 1, 2, p.size()]) for _ in x.shape])


@step
def pad(p, x):
    return tf.pad(x, [p.pick([[0, 0], [0, 0], [1, 0], [0, 1]]) for _ in x.shape])


@step
def reverse(p, x):
    return p.pick([lambda n: tf.reverse(x, [n]), lambda n: tf.roll(x, 1, n)])(p.axis(x))


@step
def scan(p, x):
    return tf.cumsum(x, p.axis(x), p.pick([True, False]), p.pick([True, False]))


@step
def softmax(p, x):
    return tf.nn.softmax(x, p.axis(x))


@step
def order(p, x):
    return tf.sort(x, p.axis(x))


@step
def dense(p, x):
    return tf.matmul(x, p.constant(x.shape[-1], 3))


@step
def product(p, x):
    return tf.matmul(x, p.like(x), **{p.pick(["transpose_a", "transpose_b"]): True})


@step
def einsum(p, x):
    y = p.tensor()
    left = "abcd"[: x.shape.rank]
    right = "".join(p.pick(["abcd"[n], "abcd"[n], "efgh"[n]]) for n in range(y.shape.rank))
    kept = [letter for letter in dict.fromkeys(left + right) if p.draw.random() < 0.6]
    return tf.einsum(f"{left},{right}->{''.join(kept)}", x, y)


@step
def convolve(p, x):
    return tf.nn.conv1d(x, p.constant(p.pick([1, 2, 3]), x.shape[-1], 3), p.pick([1, 1, 2]), "SAME")


@step
def positions(p, x):
    numbers = tf.cast(tf.range(p.size()), tf.float32)
    return p.pick([lambda: numbers, lambda: x + numbers, lambda: x * numbers[:, None]])()


@step
def filled(p, x):
    return tf.fill(p.pick([tf.shape(x), [p.size()], [p.size(), p.size()]]), p.pick([0.0, 1.0]))


@step
def gather(p, x):
    signs, rows = tf.cast(p.inputs["vector"] > 0, tf.int32), tf.range(tf.shape(x)[0])
    return p.pick(
        [
            lambda: tf.gather(x, p.pick([[0], [0, 0], signs, rows, rows[::-1], rows // 2]), axis=p.axis(x)),
            lambda: tf.gather(x, signs, batch_dims=1),
            lambda: tf.tensor_scatter_nd_add(x, tf.stack(p.draw.sample([rows, signs[:, 0]], 2), 1), x[:, 0]),
            lambda: tf.gather_nd(x, tf.stack(p.draw.sample([rows, signs[:, 0]], 2), 1)),
            lambda: tf.gather_nd(x, tf.stack([rows, p.pick([rows * 0, tf.maximum(p.lengths() - 1, 0)])], 1)),
        ]
    )()


@step
def masked(p, x):
    mask = p.pick([p.mask(x), p.mask(x), ~p.mask(x), p.like(x) > 0])
    return p.pick(
        [lambda: x * tf.cast(mask, tf.float32), lambda: tf.where(mask, x, p.pick([0.0, 0.0, 1.0]))]
    )()


@step
def pooled(p, x):
    return tf.reduce_sum(masked(p, x), p.pick([1, 1, None, [0, 1]]))


@step
def by_length(p, x):
    lengths = p.pick([p.lengths(), p.lengths(), p.lengths() + 1, tf.minimum(p.lengths(), 2)])
    mask = tf.sequence_mask(lengths, p.pick([None, tf.shape(p.inputs["items"])[1], 3]), tf.float32)
    return p.pick(
        [lambda: tf.reduce_sum(mask, 1), lambda: tf.reduce_sum(x * mask, 1), lambda: tf.reduce_mean(mask, 1)]
    )()


@step
def selected(p, x):
    mask = p.pick([p.mask(p.inputs["items"]), p.like(x) > 0, p.inputs["vector"][:, 0] > 0])
    return p.pick([lambda: tf.boolean_mask(x, mask), lambda: tf.gather_nd(x, tf.where(mask))])()


@step
@step
def ragged(p, x):
    x, mask = p.pick([(p.like(p.inputs["items"]), p.mask(p.inputs["items"])), (x, p.like(x) > 0)])
    counts = tf.math.count_nonzero(mask, list(range(1, mask.shape.rank)))
    lists = p.pick(
        [
            lambda: tf.ragged.boolean_mask(x, mask),
            lambda: tf.RaggedTensor.from_tensor(x, p.pick([p.lengths(), tf.cast(counts, tf.int32) - 1])),
            lambda: tf.RaggedTensor.from_row_lengths(
                tf.boolean_mask(x, mask), p.pick([counts, counts, counts[::-1]]), validate=False
            ),
        ]
    )()
    lists = lists[:, p.pick([slice(None), slice(None), slice(2), slice(1, None), slice(-2, None), slice(-1)])]
    lists = lists.with_flat_values(p.pick([tf.cos, tf.cos, tf.cumsum, lambda v: v[::-1]])(lists.flat_values))
    result = p.pick(
        [
            lambda: tf.reduce_sum(lists, p.pick([0, 1, 1, None])),
            lambda: p.pick([tf.reduce_sum, tf.reduce_mean])(lists.to_tensor(p.pick([0.0, 1.0])), 1),
            lambda: lists.to_tensor(shape=[None, 2, *lists.shape[2:]]),
            lambda: tf.cast(p.pick([lists.row_lengths, lists.value_rowids, lists.row_starts])(), tf.float32),
        ]
    )()
    return result if isinstance(result, tf.Tensor) else result.to_tensor()


@step
@step
def sparse(p, x):
    entries = tf.sparse.from_dense(
        tf.nn.relu(p.pick([x, *map(p.like, (p.inputs["items"], p.inputs["vector"]))]))
    )
    if p.pick([True, False]):
        entries, _ = tf.sparse.fill_empty_rows(entries, 2.0)
    rows, (unique, places) = entries.indices[:, p.pick([0, 0, 1])], tf.unique(tf.round(entries.values))
    return p.pick(
        [
            lambda: tf.sparse.to_dense(entries, p.pick([0.0, 1.0])),
            lambda: tf.sparse.to_dense(
                tf.sparse.reshape(entries, p.pick([[tf.shape(x)[0], -1], [-1, 3], [1, -1]]))
            ),
            lambda: tf.sparse.sparse_dense_matmul(entries, p.constant(x.shape[1], 3)),
            lambda: tf.math.unsorted_segment_sum(entries.values, rows, p.pick([tf.shape(x)[0], p.size(), 9])),
            lambda: tf.math.segment_sum(entries.values, rows),
            lambda: tf.sparse.segment_mean(p.pick([tf.cos, tf.cumsum])(unique), places, rows),
            lambda: tf.reduce_sum(unique),
            lambda: tf.gather(tf.math.unsorted_segment_sum(entries.values, places, tf.size(unique)), places),
        ]
    )()


@step
def counted(p, x):
    ids = tf.cast(tf.abs(x) * 2, tf.int32)
    ids = p.pick([ids, tf.where(x != 0, ids, 3)])
    if p.pick([True, False]):
        return tf.reduce_sum(tf.one_hot(ids, p.pick([3, 4])), p.axis(x))
    return tf.math.bincount(
        ids, minlength=3, maxlength=p.pick([3, 3, 4, None]), axis=p.pick([-1, -1, 0]), dtype=tf.float32
    )


@step
def nested(p, x):
    return tf.function(p.inner, autograph=False)(x)


@step
def branch(p, x):
    condition = p.pick(
        [tf.reduce_sum(p.tensor()) > 0, p.size() > 2, tf.random.stateless_normal([], [1, 2]) > 0]
    )
    return tf.cond(condition, lambda: p.inner(x), lambda: p.pick([x, tf.ones_like(x)]))


@step
def loop(p, x):
    count = p.pick([2, 3, p.size()])
    body = lambda n, value: (n + 1, tf.ensure_shape(tf.tanh(p.inner(value)), x.shape))  # noqa: E731
    return tf.while_loop(lambda n, _: n < count, body, (0, x))[1]


@step
def mapped(p, x):
    other = p.tensor()
    each = p.pick([tf.sort, tf.reduce_max, tf.cos, lambda row: row + tf.reduce_sum(other), tf.reduce_sum])
    if p.pick([True, True, False]):
        return tf.map_fn(each, x)
    return tf.scan(lambda before, row: before + row, x)


@step
def attend(p, x):
    events = p.like(p.inputs["events"])
    events += p.pick([0.0, tf.cast(tf.range(tf.shape(events)[1]), tf.float32)[:, None]])
    scores, mask = tf.tanh(tf.matmul(events, events, transpose_b=True)), p.mask(p.inputs["items"])
    mask = p.pick([mask[:, None], mask[:, None], mask[:, :, None], mask[:, None] & mask[:, :, None]])
    attended = tf.matmul(tf.nn.softmax(tf.where(mask, scores, p.pick([-1e9, -1e9, -1.0]))), events)
    return p.pick([attended, attended[:, 0]])


@step
def recurrent(p, x):
    events = p.like(p.inputs["events"])
    steps, is_reversed = tf.shape(events)[1], p.pick([False, True])

    def listed(tensor):
        tensor = tf.transpose(tensor, [1, 0, 2])
        tensor = tf.reverse(tensor, [0]) if is_reversed == p.pick([True] * 5 + [False]) else tensor
        return tf.TensorArray(tensor.dtype, steps).unstack(tensor)

    items, masks = listed(events), listed(p.pick([p.mask(events), p.mask(events), events > -9]))

    def body(n, state, clock, states):
        time = p.pick([0.0, 0.0, clock, tf.cast(n, tf.float32)])
        new = tf.tanh(
            p.pick([tf.sin, tf.sin, lambda v: centre(p, v)])(state) + items.read(p.pick([n, n, n, 0])) + time
        )
        kept = tf.where(masks.read(n), *p.pick([(new, state), (new, state), (state, new), (new, new)]))
        return n + 1, tf.ensure_shape(kept, state.shape), clock + 1, states.write(n, p.pick([new, kept]))

    start = (0, tf.zeros_like(p.inputs["vector"]), 0.0, tf.TensorArray(tf.float32, steps))
    _, state, clock, states = tf.while_loop(lambda n, *_: n < steps, body, start)
    return p.pick([state, state, state + clock, tf.transpose(states.stack(), [1, 0, 2])])
