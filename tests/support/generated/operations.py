"""A grammar of TensorFlow operations. It writes functions whose result has the shape of their argument.

Axes are drawn at random, so a function may treat each row by itself or mix the rows, and the grammar notes which.
The operations are smooth or have isolated kinks, and keep their values small.
"""

ELEMENTWISE = [
    "tf.tanh(x)",
    "tf.sin(x)",
    "tf.nn.softplus(x) - 0.5",
    "x * tf.sigmoid(x)",
    "tf.math.erf(x)",
    "tf.math.asinh(x)",
    "tf.math.log1p(tf.square(x)) + 0.5 * x",
    "tf.math.lgamma(2.0 + tf.tanh(x))",
    "tf.math.bessel_i1e(x) + 0.5 * x",
    "tf.where(x > 0.13, x, 0.13 + 0.5 * (x - 0.13))",
    "tf.clip_by_value(x, -0.9, 1.1)",
    "tf.cast(tf.cos(tf.cast(x, tf.float64)), x.dtype) + x",
    "keras.ops.gelu(x)",
]
ALONG_AN_AXIS = [
    "x + tf.nn.softmax(x, axis={axis})",
    "0.5 * tf.nn.log_softmax(x, axis={axis}) + 0.3 * x",
    "0.5 * tf.cumsum(x, axis={axis})",
    "x + 0.5 * tf.cumsum(tf.tanh(x), axis={axis}, exclusive=True, reverse=True)",
    "0.5 * tf.math.cumulative_logsumexp(x, axis={axis})",
    "x + 0.5 * tf.reverse(x, [{axis}])",
    "x - 0.5 * tf.roll(x, 1, {axis})",
    "x + 0.5 * tf.sort(x, axis={axis})",
    "tf.math.l2_normalize(2.0 + tf.tanh(x), axis={axis}) + 0.5 * x",
    "x + 0.5 * tf.gather(x, tf.range(tf.shape(x)[{axis}]) // 2, axis={positive})",
    "x + 0.5 * tf.concat([x[{before}1:], x[{before}:1]], {axis})",
    "x - 0.5 * tf.pad(x, {paddings})[{before}:-1]",
    "x - 0.5 * x[{before}:1]",
    "x + 0.5 * tf.expand_dims(tf.sin(x[{before}-1]), {axis})",
    "x * (0.5 + 1.0 / tf.cast(tf.shape(x)[{axis}], x.dtype))",
    "x * tf.reshape(tf.cos(0.3 * tf.cast(tf.range(tf.shape(x)[{axis}]), x.dtype)), {spread})",
    "x + 0.5 * tf.reduce_mean(tf.tanh(tf.expand_dims(x, {positive}) - tf.expand_dims(x, {next})), {next})",
    "x * (1.0 + 0.5 * tf.stop_gradient(tf.nn.softmax(x, axis={axis})))",
    "(x - tf.nn.moments(x, [{axis}], keepdims=True)[0]) * 0.5 + 0.5 * x",
]
REDUCTIONS = [
    "tf.reduce_mean",
    "tf.reduce_sum",
    "tf.reduce_max",
    "tf.reduce_min",
    "tf.reduce_logsumexp",
    "tf.math.reduce_variance",
    "keras.ops.mean",
]
COMBINATIONS = ["x - 0.5 * tf.tanh({})", "x * (1.0 + 0.5 * tf.tanh({}))", "x / (1.5 + tf.sin({}))"]


class Grammar:
    def __init__(self, rng):
        self._rng = rng
        self.definitions = []
        """The source of every function so far."""
        self.used = set()
        """The axes along which the latest function works."""

    def function(self, rank, axes):
        """Defines a function that works only along `axes`, and returns its name."""
        self.used = set()
        return self._chain(list(range(rank)), set(axes), depth=2)

    def reduction(self):
        return self._rng.choice(REDUCTIONS)

    def _define(self, lines, decorator=None):
        name = f"f{len(self.definitions)}"
        body = "".join(f"\n    {line}" for line in lines)
        self.definitions.append((f"{decorator}\n" if decorator else "") + f"def {name}(x):{body}")
        return name

    def _chain(self, layout, allowed, depth, decorator=None):
        """`layout` holds, for each axis of `x`, the axis of the first argument that it came from."""
        steps = [self._step(layout, allowed, depth) for _ in range(self._rng.randint(1, max(depth, 1)))]
        return self._define([*(f"x = {step}" for step in steps[:-1]), f"return {steps[-1]}"], decorator)

    def _step(self, layout, allowed, depth):
        rules = {self._elementwise: 2, self._along_an_axis: 5, self._broadcast: 3, self._product: 1}
        if depth:
            rules |= {self._transposed: 1, self._reshaped: 1, self._nested: 1.5, self._branched: 1.5}
            rules |= {self._custom_gradient: 1.5, self._looped: 0.3}
        (rule,) = self._rng.choices(list(rules), list(rules.values()))
        return rule(layout, allowed, depth - 1) or self._elementwise()

    def _take(self, origins, allowed):
        """Whether an operation may work along these axes. If so, it is taken to."""
        if set(origins) <= allowed:
            self.used |= set(origins)
        return set(origins) <= allowed

    def _axis(self, layout, allowed):
        axes = [axis for axis, origin in enumerate(layout) if origin in allowed]
        axis = self._rng.choice(axes)
        self.used.add(layout[axis])
        return axis

    def _spelled(self, axis, layout):
        return self._rng.choice([axis, axis - len(layout)])

    def _elementwise(self, *_):
        return self._rng.choice(ELEMENTWISE)

    def _along_an_axis(self, layout, allowed, _):
        axis, axes = self._axis(layout, allowed), range(len(layout))
        return self._rng.choice(ALONG_AN_AXIS).format(
            axis=self._spelled(axis, layout),
            positive=axis,
            next=axis + 1,
            before=":, " * axis,
            paddings=[[int(each == axis), 0] for each in axes],
            spread=[-1 if each == axis else 1 for each in axes],
        )

    def _broadcast(self, layout, allowed, _):
        axes = sorted({self._axis(layout, allowed) for _ in range(self._rng.randint(1, 2))})
        # Leading axes come back by broadcasting alone.
        keeps = axes != list(range(len(axes))) or self._rng.random() < 0.5
        spelled = None if len(axes) == len(layout) else [self._spelled(axis, layout) for axis in axes]
        reduced = f"{self.reduction()}(x, axis={spelled}, keepdims={keeps})"
        return self._rng.choice(COMBINATIONS).format(reduced)

    def _product(self, layout, allowed, _):
        if len(layout) > 1 and self._rng.random() < 0.5 and self._take(layout[-2:], allowed):
            return (
                "0.5 * x + tf.matmul(tf.nn.softmax(tf.matmul(tf.tanh(x), x, transpose_b=True)), tf.tanh(x))"
            )
        letters = "abc"[: len(layout)]
        summed = letters[self._axis(layout, allowed)]
        other = letters.replace(summed, "z")
        return f'x + 0.2 * tf.einsum("{letters},{other}->{letters}", tf.tanh(x), tf.sin(x))'

    def _transposed(self, layout, allowed, depth):
        order = self._rng.sample(range(len(layout)), len(layout))
        inner = self._chain([layout[axis] for axis in order], allowed, depth)
        return f"tf.transpose({inner}(tf.transpose(x, {order})), {[order.index(n) for n in sorted(order)]})"

    def _reshaped(self, layout, allowed, depth):
        if self._rng.random() < 0.5 and self._take(layout, allowed):
            return f"tf.reshape({self._chain(layout[:1], allowed, depth)}(tf.reshape(x, [-1])), tf.shape(x))"
        if len(layout) > 1 and layout[-1] in allowed:
            inner = self._chain([None, layout[-1]], allowed, depth)
            return f"tf.reshape({inner}(tf.reshape(x, [-1, tf.shape(x)[-1]])), tf.shape(x))"
        return "tf.reshape(tf.tanh(tf.reshape(x, [-1])), tf.shape(x))"

    def _nested(self, layout, allowed, depth):
        return f"{self._chain(layout, allowed, depth, '@tf.function(autograph=False)')}(x)"

    def _branched(self, layout, allowed, depth):
        condition = "tf.size(x) > 0"
        if self._rng.random() < 0.6 and self._take(layout, allowed):
            condition = f"{self.reduction()}(x) > {self._rng.choice([-0.31, 0.07, 0.43, 1.21])}"
        first, second = (self._chain(layout, allowed, depth) for _ in range(2))
        return f"tf.cond({condition}, lambda: {first}(x), lambda: {second}(x))"

    def _custom_gradient(self, layout, allowed, _):
        forward, backward = (self._chain(layout, allowed, 0) for _ in range(2))
        gradient = self._rng.choice([f"dy * tf.cos({backward}(x))", f"dy + 0.1 * tf.tanh({backward}(dy))"])
        line = f"return {forward}(x), lambda dy: (lambda dy: {gradient})(tf.convert_to_tensor(dy))"
        return f"{self._define([line], '@tf.custom_gradient')}(x)"

    def _looped(self, layout, allowed, _):
        body = f"lambda n, x: (n + 1, tf.reshape({self._chain(layout, allowed, 0)}(x), tf.shape(x)))"
        return f"tf.while_loop(lambda n, x: n < 2, {body}, (0, x))[1]"
