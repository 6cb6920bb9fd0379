"""Writes a small random Keras program, with a `build` function, and notes what is true of its model."""

import textwrap

from generated.operations import Grammar

WIDTH = 3
IDS = 6
WORDS = ["ash", "elm", "fir", "oak", "yew"]
OPTIMIZERS = [
    "SGD(0.05",
    "SGD(0.03, momentum=0.8",
    "SGD(keras.optimizers.schedules.ExponentialDecay(0.08, 2, 0.7)",
    "Adagrad(0.05",
    # A large epsilon, or rounding errors in a gradient that should be 0 would become whole steps.
    "Adam(0.02, epsilon=0.01",
    "AdamW(0.02, weight_decay=0.1, epsilon=0.01",
    "Adamax(0.02, epsilon=0.01",
    "RMSprop(0.02, epsilon=0.001",
]
OPTIMIZER_OPTIONS = [
    "clipnorm=0.2",
    "global_clipnorm=0.3",
    "clipvalue=0.05",
    "gradient_accumulation_steps=2",
    "use_ema=True, ema_momentum=0.6",
]
LOSSES = {
    "numbers": ["MeanSquaredError(", "Huber(delta=0.7, ", "LogCosh(", "MeanAbsoluteError("],
    "flags": ["BinaryCrossentropy(", "BinaryFocalCrossentropy(", "Dice(", "Tversky(alpha=0.3, "],
    "class": ["SparseCategoricalCrossentropy(", "SparseCategoricalCrossentropy(ignore_class=1, "],
}
METRICS = {
    "numbers": ["MeanAbsoluteError()", "RootMeanSquaredError()", "CosineSimilarity()", "LogCoshError()"],
    "flags": ["BinaryAccuracy()", "AUC(num_thresholds=20)", "Precision()", "BinaryCrossentropy()"],
    "class": ["SparseCategoricalAccuracy()", "SparseCategoricalCrossentropy()"],
}
ACTIVATIONS = {"numbers": None, "flags": "sigmoid", "class": "softmax"}
REDUCTIONS = ["sum_over_batch_size", "sum", "mean", "mean_with_sample_weight"]
COUNTERS = [
    ("words", f"StringLookup(vocabulary={WORDS[:3]}"),
    ("words", f'StringLookup(vocabulary={WORDS[:3]}, mask_token=""'),
    ("words", "Hashing(4"),
    ("ids", "IntegerLookup(vocabulary=[0, 2, 3]"),
    ("ids", f"CategoryEncoding({IDS}"),
]
ALTERATIONS = [
    "tf.clip_by_global_norm(gradients, 0.2)[0]",
    "[tf.clip_by_value(each, -0.05, 0.05) for each in gradients]",
    "[tf.tanh(3.0 * each) for each in map(tf.convert_to_tensor, gradients)]",
]


class Program:
    """With `for_scoring`, lists are more frequent, and only the forward pass varies."""

    def __init__(self, rng, for_scoring):
        self._rng, self._grammar, self._for_scoring = rng, Grammar(rng), for_scoring
        self._classes, self._lines, self._methods = [], [], []
        self.inputs = {}
        """The kind of each feature column."""
        self.labels = {}
        """The kind of each label column, which is named as its output."""
        self.traits = set()
        """What the model has, in words."""
        self.mixing_layers = []
        """The names of the layers that mix rows without `all_gather`."""
        self.mixes_rows = self.sees_padding = self.alters_gradients = self.is_per_item = False
        self.takes_empty_lists = True
        self.takes_ragged_lists = False
        """Whether the model has no use for padding, so that plain Keras is given none."""
        # Small batches leave some workers without a row.
        self.batch_size = rng.randint(2, 7)
        self.takes_pairs = not for_scoring and self.batch_size % 2 == 0 and self._chance(0.15)
        """Whether every batch has an even number of rows, which a loss may then compare in pairs."""
        self.takes_full_batches = not for_scoring and self._chance(0.05, "fixed batch size")
        self._write_layers()
        may_weigh = not self.is_per_item and not for_scoring
        self.is_weighted = may_weigh and self._chance(0.35, "sample weights")
        self.class_weight = None
        if may_weigh and not self.is_weighted and self.labels == {"y": "class"} and self._chance(0.4):
            self.class_weight = {0: 0.5, 1: 2.0, 2: 1.2}
            self.traits.add("class weights")
        self._write_training()
        if "items" in self.inputs and not self.takes_ragged_lists:
            self.traits.add("list whose padding is seen" if self.sees_padding else "masked list")
        self.source = "\n\n".join([*self._grammar.definitions, *self._classes, self._build()]) + "\n"

    def _chance(self, probability, trait=None):
        happens = self._rng.random() < probability
        if happens and trait:
            self.traits.add(trait)
        return happens

    def _function(self, place, rank, mixing):
        """A function from the grammar, which may work along the rows with the chance `mixing`."""
        name = self._grammar.function(rank, range(0 if self._chance(mixing) else 1, rank))
        self.traits.add(f"{place} that works along the rows" if 0 in self._grammar.used else f"own {place}")
        return name

    def _input(self, name, kind, arguments):
        self.inputs[name] = kind
        arguments += f", batch_size={self.batch_size}" if self.takes_full_batches else ""
        self._lines.append(f'{name} = inputs["{name}"] = keras.Input({arguments}, name="{name}")')

    def _apply(self, variable, layer, argument=None):
        self._lines.append(f"{variable} = {layer}({argument or variable})")

    def _layer(self, call, signature="x", shape="shape", keeps_mask=True):
        """Defines a layer class, and returns the source that makes one, and its name."""
        name = f"Own{len(self._classes)}"
        lines = [f"def call(self, {signature}):", *(f"    {line}" for line in call)]
        lines += ["def compute_output_shape(self, shape):", f"    return {shape}"]
        lines += ["def compute_mask(self, x, mask=None):", f"    return {'mask' if keeps_mask else None}"]
        self._classes.append(f"class {name}(layers.Layer):\n" + textwrap.indent("\n".join(lines), "    "))
        return f'{name}(name="{name.lower()}")', name.lower()

    def _write_layers(self):
        rng, branches = self._rng, ["h"]
        if self._chance(0.7 if self._for_scoring else 0.3):
            self._write_list()
            branches.append("s")
        if self.is_per_item:
            self._write_outputs("s")
            return
        if self._chance(0.25):
            self._input("x", "grid", f"(2, {WIDTH})")
            self._apply("h", f'layers.Dense({WIDTH}, "tanh")', "x")
            self._write_block("h", rank=3)
            self._apply("h", rng.choice(["layers.Flatten()", "layers.GlobalAveragePooling1D()"]))
        else:
            self._input("x", "vector", f"({WIDTH},)")
            self._lines.append("h = x")
        if self._chance(0.3, "Embedding"):
            self._input("key", "id", '(), dtype="int32"')
            penalty = ', embeddings_regularizer="l2"' if self._chance(0.2) else ""
            self._apply("e", f"layers.Embedding({IDS}, 2{penalty})", "key")
            branches.append("e")
        if len(branches) > 1:
            self._apply("h", "layers.Concatenate()", f"[{', '.join(branches)}]")
        penalty = rng.choice(["", "", "", "", ', kernel_regularizer="l2"', ', activity_regularizer="l2"'])
        self._apply("h", f'layers.Dense({WIDTH}, "tanh"{penalty})')
        for _ in range(rng.randint(0, 2)):
            self._write_block("h", rank=2)
        self._write_outputs("h")

    def _write_block(self, variable, rank, is_list=False):
        """A layer that keeps the shape."""
        rng = self._rng
        kinds = {"own": 4, "add_loss": 2, "BatchNormalization": 1.5, "stock": 1.5, "all_gather": 0.5}
        (kind,) = rng.choices(list(kinds), list(kinds.values()))
        if kind == "own":
            layer, name = self._layer([f"return {self._function('layer', rank, mixing=0.25)}(x)"])
            if 0 in self._grammar.used:
                self.mixes_rows = True
                self.mixing_layers.append(name)
            self.sees_padding |= is_list and 1 in self._grammar.used
        elif kind == "add_loss":
            penalty = f"{self._grammar.reduction()}(tf.square({self._function('add_loss', rank, 0.5)}(x)))"
            layer, _ = self._layer([f"self.add_loss(0.1 * {penalty})", "return x"])
            self.sees_padding |= is_list
        elif kind == "all_gather":
            statistic = f"{self._grammar.reduction()}(all_gather(x), axis=0)"
            layer, _ = self._layer([f"return x - 0.5 * tf.tanh({statistic})"])
            self.mixes_rows = True
            self.traits.add(kind)
        elif kind == "BatchNormalization":
            option = rng.choice(["", "", ", synchronized=True", ", center=False"])
            layer = f"layers.BatchNormalization(momentum=0.7, epsilon=0.05{option})"
            self.traits.add(kind)
        else:
            stock = ["LayerNormalization(epsilon=0.05)", "PReLU(shared_axes=[1])", "Softmax()"]
            layer = f"layers.{rng.choice(stock[::2] if is_list else stock)}"
        self._apply(variable, layer)

    def _write_list(self):
        rng = self._rng
        kind = rng.choice(["ids", "ids", "ids", "ids", "words", "vectors", "counts", "ragged"])
        if kind == "counts":
            self._write_counts()
            return
        if kind == "ragged":
            self._input("items", "floats", "(None,), ragged=True")
            pooled = f"tf.{rng.choice(['reduce_sum', 'reduce_mean'])}(tf.cos(x), axis=1)[:, None]"
            self._apply("s", self._layer([f"return {pooled}"], "x", "(shape[0], 1)", False)[0], "items")
            self.takes_empty_lists, self.takes_ragged_lists = "sum" in pooled, True
            self.traits.add("ragged list")
            return
        is_masked = self._chance(0.65)
        self.sees_padding = not is_masked
        if kind == "vectors":
            self._input("items", kind, "(None, 2)")
            self._apply("s", f"layers.Dense({WIDTH})", "layers.Masking()(items)" if is_masked else "items")
        else:
            self._input("items", kind, f'(None,), dtype="{"string" if kind == "words" else "int32"}"')
            lookups = [
                f'StringLookup(vocabulary={WORDS[:4]}, mask_token="")',
                f'Hashing({IDS}, mask_value="")',
            ]
            ids = f"layers.{rng.choice(lookups)}(items)" if kind == "words" else "items"
            first = 'embeddings_initializer="glorot_uniform"'
            self._apply("s", f"layers.Embedding({IDS}, {WIDTH}, mask_zero={is_masked}, {first})", ids)
        if self._chance(0.3):
            self._write_block("s", rank=3, is_list=True)
        if self._chance(0.1, "attention"):
            self._apply("s", "layers.MultiHeadAttention(1, 2)", "s, s")
        elif self._chance(0.1, "Conv1D"):
            self._apply("s", f'layers.Conv1D({WIDTH}, 2, padding="same")')
            self.sees_padding, is_masked = True, False
        self.is_per_item = self._chance(0.2, "output for each item")
        if not self.is_per_item:
            self._write_pooling(is_masked)

    def _write_counts(self):
        kind, layer = self._rng.choice(COUNTERS)
        self._input("items", kind, f'(None,), dtype="{"string" if kind == "words" else "int64"}"')
        self._apply(
            "s", f'layers.{layer}, output_mode="{self._rng.choice(["count", "multi_hot"])}")', "items"
        )
        self._apply("s", 'layers.Dense(2, "tanh")', 'keras.ops.cast(s, "float32")')
        self.takes_ragged_lists = True
        self.traits.add("counted list")

    def _write_pooling(self, is_masked):
        kinds = {"average": 4, "max": 1, "recurrent": 1.5, "own": 2, "own with mask": 2 * is_masked}
        (kind,) = self._rng.choices(list(kinds), list(kinds.values()))
        shape = "(shape[0], shape[2])"
        if kind == "average":
            layer, self.takes_empty_lists = "layers.GlobalAveragePooling1D()", False
        elif kind == "max":
            layer, self.sees_padding = "layers.GlobalMaxPooling1D()", True
        elif kind == "recurrent":
            cell = self._rng.choice(["SimpleRNN", "GRU", "LSTM"])
            layer = f"layers.{cell}(2, go_backwards={self._chance(0.3)})"
            self.traits.add("recurrent layer")
        elif kind == "own":
            layer, _ = self._layer([f"return {self._grammar.reduction()}(x, axis=1)"], "x", shape, False)
            self.sees_padding = True
        else:
            divisors = ["1.0", "(1.0 + tf.reduce_sum(kept, 1))", "tf.cast(tf.shape(x)[1], x.dtype)"]
            divisor = self._rng.choice(divisors)
            call = [
                "kept = tf.cast(mask, x.dtype)[:, :, None]",
                f"return tf.reduce_sum(x * kept, 1) / {divisor}",
            ]
            layer, _ = self._layer(call, "x, mask=None", shape, False)
            self.sees_padding |= "shape" in divisor
        self._apply("s", layer)

    def _write_outputs(self, variable):
        has_two = not self.is_per_item and self._chance(0.12, "two outputs")
        for name in ["y", "z"] if has_two else ["y"]:
            kinds = ["numbers"] if self._for_scoring else ["numbers", "numbers", "flags", "class"]
            kind = self.labels[name] = self._rng.choice(kinds)
            self._apply(name, f'layers.Dense({WIDTH}, {ACTIVATIONS[kind]!r}, name="{name}")', variable)

    def _errors(self, kind, place, mixing):
        """Lines that compute `errors`, with the shape of `y_pred`."""
        rank = 3 if self.is_per_item else 2
        target = f"tf.one_hot(tf.cast(y_true, tf.int32), {WIDTH})" if kind == "class" else "y_true"
        function = self._function(place, rank, mixing)
        self.sees_padding |= self.is_per_item
        lines = [f"target = tf.reshape(tf.cast({target}, y_pred.dtype), tf.shape(y_pred))"]
        if self.takes_pairs:
            self.traits.add(f"{place} on pairs of rows")
            lines += [
                "pairs = tf.reshape(y_pred, tf.concat([[-1, 2], tf.shape(y_pred)[1:]], 0))",
                "y_pred = y_pred - 0.5 * tf.reshape(tf.reverse(pairs, [1]), tf.shape(y_pred))",
            ]
        forms = [
            f"{function}(y_pred - target)",
            f"{function}(y_pred) - target",
            f"y_pred - {function}(target)",
        ]
        return [*lines, f"errors = tf.square({self._rng.choice(forms)})"]

    def _own_function(self, kind, place):
        name = f"{place}{len(self._classes)}"
        axis = "axis=None" if not self.is_per_item and self._chance(0.2) else "axis=-1"
        lines = [*self._errors(kind, place, 0.6), f"return {self._grammar.reduction()}(errors, {axis})"]
        self._classes.append(f"def {name}(y_true, y_pred):\n" + textwrap.indent("\n".join(lines), "    "))
        return name

    def _loss(self, kind):
        if self._for_scoring:
            return '"mse"'
        if self._chance(0.5):
            return self._own_function(kind, "loss")
        loss, reduction = self._rng.choice(LOSSES[kind]), self._rng.choice(REDUCTIONS[:1] + REDUCTIONS)
        self.sees_padding |= self.is_per_item and loss.startswith(("Dice", "Tversky"))
        return f'keras.losses.{loss}reduction="{reduction}")'

    def _metrics(self, kind):
        metrics = [f"keras.metrics.{self._rng.choice(METRICS[kind])}"]
        # Only the metrics that are a mean look at a mask.
        self.sees_padding |= self.is_per_item and any(name in metrics[0] for name in ("AUC", "Prec", "Root"))
        return (
            f"[{', '.join(metrics + [self._own_function(kind, 'metric') for _ in range(self._chance(0.3))])}]"
        )

    def _by_output(self, write):
        written = {name: write(kind) for name, kind in self.labels.items()}
        if len(written) == 1:
            return written["y"]
        return "{" + ", ".join(f'"{name}": {each}' for name, each in written.items()) + "}"

    def _write_training(self):
        rng = self._rng
        option = f", {rng.choice(OPTIMIZER_OPTIONS)}" if self._chance(0.25) else ""
        optimizer = OPTIMIZERS[0] if self._for_scoring else rng.choice(OPTIMIZERS) + option
        self._compiled = [f"keras.optimizers.{optimizer})", f"loss={self._by_output(self._loss)}"]
        if self._for_scoring:
            self._compiled.append(f"metrics={self._by_output(lambda _: ['mse'])}")
            return
        if self._chance(0.5):
            argument = "weighted_metrics" if self.is_weighted and self._chance(0.6) else "metrics"
            self._compiled.append(f"{argument}={self._by_output(self._metrics)}")
        if len(self.labels) > 1:
            self._compiled.append('loss_weights={"y": 1.0, "z": 0.5}')
        elif self._chance(0.2):
            self._write_compute_loss()
        elif self._chance(0.3):
            self._write_train_step()

    def _own_total(self, place):
        lines = self._errors(self.labels["y"], place, 0.5)
        if self.is_weighted or self.class_weight:
            lines.append("if sample_weight is not None:")
            lines.append("    errors *= tf.reshape(tf.cast(sample_weight, errors.dtype), [-1, 1])")
        total = f"{self._grammar.reduction()}(errors)"
        forms = ["{}", "{}", "tf.sqrt(1.0 + {})", "{} / tf.cast(tf.shape(errors)[0], errors.dtype)"]
        return [*lines, f"loss = 0.5 * {self._rng.choice(forms).format(total)}"]

    def _write_compute_loss(self):
        lines = ["y_true, output = y, y_pred", *self._own_total("compute_loss")]
        rest = ["super().compute_loss(x, y, output, sample_weight, training)", "sum(self.losses)"]
        self._methods += [
            "def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):",
            *(f"    {line}" for line in [*lines, f"return loss + {self._rng.choice(rest)}"]),
        ]

    def _write_train_step(self):
        self.traits.add("train_step")
        loss = ["loss = self.compute_loss(x, y_true, y_pred, sample_weight)"]
        if self._chance(0.6):
            loss = [*self._own_total("step's loss"), "loss += sum(self.losses)"]
        self.alters_gradients = self._chance(0.3, "altered gradients")
        lines = [
            "x, y_true, sample_weight = keras.utils.unpack_x_y_sample_weight(data)",
            "with tf.GradientTape() as tape:",
            "    output = y_pred = self(x, training=True)",
            *(f"    {line}" for line in loss),
            "gradients = tape.gradient(loss, self.trainable_weights)",
            *([f"gradients = {self._rng.choice(ALTERATIONS)}"] if self.alters_gradients else []),
            "self.optimizer.apply(gradients, self.trainable_weights)",
            'next(each for each in self.metrics if each.name == "loss").update_state(loss)',
            "return self.compute_metrics(x, y_true, output, sample_weight)",
        ]
        self._methods += ["def train_step(self, data):", *(f"    {line}" for line in lines)]

    def _build(self):
        outputs = "y" if len(self.labels) == 1 else '{"y": y, "z": z}'
        model = f"{'Net' if self._methods else 'keras.Model'}(inputs, {outputs})"
        if "items" not in self.inputs and not self.takes_full_batches and self._chance(0.15, "subclassed"):
            model = f"Net(keras.Model(inputs, {outputs}))"
            columns = ", ".join(f'"{name}": inputs["{name}"]' for name in self.inputs)
            self._methods += [
                "def __init__(self, body):",
                "    super().__init__()",
                "    self.body = body",
                "def call(self, inputs, training=False):",
                f"    return self.body({{{columns}}}, training=training)",
            ]
        lines = [
            "inputs = {}",
            *self._lines,
            f"model = {model}",
            f"model.compile({', '.join(self._compiled)})",
            "return model",
        ]
        subclass = "class Net(keras.Model):\n" + textwrap.indent("\n".join(self._methods), "    ") + "\n\n"
        return (
            (subclass if self._methods else "") + "def build():\n" + textwrap.indent("\n".join(lines), "    ")
        )
