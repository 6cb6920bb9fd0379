"""Every path gives a model the same value for the same cell, or refuses it by its column's name."""

import base64
import contextlib
import math
from decimal import Decimal
from fractions import Fraction

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from conversions import export, first_step, served, wire
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_models import save, spec

import tensorkiln as tk
from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.data.sources.tables import table_source
from tensorkiln.driver.trained import saved_model_of
from tensorkiln.errors import DataError
from tensorkiln.scoring.plan import plan_scoring

BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
LARGEST = {"bfloat16": 3.39e38, "float16": 65519, "float32": 3.4028235e38, "float64": math.inf}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TARGETS = [*BITS, "uint8", "int32", "int64"]
EDGES = [2**n + step for n in (0, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1, 2)]
WHOLE = st.sampled_from(EDGES + [-each for each in EDGES]) | st.integers(-(2**65), 2**65)
REFUSED = "refused"
SOURCES = {pa.float16(): "float32", pa.float32(): "float32", pa.float64(): "float64"}


@st.composite
def numbers(draw):
    """A value, and an Arrow type that holds it."""
    name = draw(st.sampled_from([*INTEGERS, "float16", "float32", *["float64", "int64", "decimal"] * 3]))
    if name in INTEGERS:
        return min(max(draw(WHOLE), np.iinfo(name).min), np.iinfo(name).max), pa.from_numpy_dtype(name)
    if name == "decimal":
        value = Decimal(draw(WHOLE)) + draw(st.sampled_from([0, 0, Decimal("0.25")]))
        kinds = [pa.decimal128(30, 2), pa.decimal256(50, 4), *[pa.decimal128(20, 0)] * (value % 1 == 0)]
        return value, draw(st.sampled_from(kinds))
    value = draw(WHOLE | st.sampled_from([0.1, -0.0, 1e-320, 2**24 + 0.5, 1e20, 1e300, math.inf]))
    with np.errstate(over="ignore"):
        return np.array(float(value)).astype(name).item(), pa.from_numpy_dtype(name)


@st.composite
def column_of(draw, value, kind):
    """One row, in any of Arrow's layouts."""
    cell = pa.array(np.array([value] * 2, "float16")) if kind == pa.float16() else pa.array([value] * 2, kind)
    layouts = [
        cell,
        pa.DictionaryArray.from_arrays([1, 0], cell),
        pa.ListArray.from_arrays([0, 1, 2], cell),
        pa.LargeListArray.from_arrays([0, 1, 2], cell),
        pa.FixedSizeListArray.from_arrays(cell, 1),
    ]
    return draw(st.sampled_from(layouts))[1:]


def allowed(value, source, target):
    """What may become of a number: a refusal, itself, or the range of its roundings."""
    if value in (math.inf, -math.inf):
        return [value if target in BITS else REFUSED]
    exact = Fraction(value)
    is_whole = exact.denominator == 1
    if target not in BITS:
        is_sure = source not in BITS or abs(exact) < 2 ** BITS[source]
        fits = is_whole and is_sure and np.iinfo(target).min <= exact <= np.iinfo(target).max
        return [int(exact) if fits else REFUSED]
    if abs(exact) > LARGEST[target]:
        return [REFUSED]
    if is_whole and (source is None or abs(exact) <= 2**64):
        return [int(exact) if len(bin(abs(int(exact)))[2:].rstrip("0")) <= BITS[target] else REFUSED]
    near = pytest.approx(float(exact), rel=2.0 ** (1 - BITS[target]), abs=1e-37)
    # Half types are reached through float32, in which a large fraction is whole.
    return [near, REFUSED] if BITS[target] < 24 and abs(exact) >= 2**22 else [near]


def in_json(value):
    """As the server parses it."""
    is_integer = not isinstance(value, float) and value % 1 == 0 and -(2**63) <= value < 2**64
    return int(value) if is_integer else float(value)


def outcome(name, path):
    try:
        return np.ravel(np.asarray(path(), object))[0]
    except DataError as error:
        assert repr(name) in str(error), error
        return REFUSED


def echo():
    inputs = {name: keras.Input((1,), dtype=name, name=name) for name in [*TARGETS, "string"]}
    model = keras.Model(inputs, {f"{n}_out": keras.layers.Identity(dtype=n)(t) for n, t in inputs.items()})
    model.compile()
    return model


ROW = {**{name: [0.0 if name in BITS else 0] for name in TARGETS}, "string": [""]}


@pytest.fixture(scope="module", params=[None, dict], ids=["plain", "transformed"])
def paths(request, tmp_path_factory):
    wired = wire(echo, ROW, transform=request.param)
    folder = export(wired, tmp_path_factory.mktemp("echo"))
    scorer = plan_scoring(saved_model_of(folder), table_source(ROW))
    with served(folder) as server:
        yield Paths(wired, scorer, server)


class Paths:
    def __init__(self, wired, scorer, server):
        self._wired, self._scorer, self._server = wired, scorer, server

    def fit(self, name, column):
        data = first_step(self._wired, ROW | {name: column})
        return keras.utils.unpack_x_y_sample_weight(data)[0][name].numpy().tolist()

    def predict(self, name, column):
        rows = table_source(ROW | {name: column}).table.to_batches()[0]
        return self._scorer.score(rows)[self._scorer.schema.names.index(f"{name}_out")].to_pylist()

    def rest(self, name, value):
        return self._server.rest({"inputs": ROW | {name: [value]}})["outputs"][f"{name}_out"]

    def grpc(self, name, column):
        rows = table_source(ROW | {name: column}).table
        arrays = {key: to_numpy(rows[key], each) for key, each in self._wired.recipe.features.items()}
        return self._server.grpc(arrays)[f"{name}_out"].tolist()


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data(), numbers(), st.sampled_from(TARGETS))
def test_a_number_arrives_alike_by_every_path(paths, data, number, target):
    value, kind = number
    column = data.draw(column_of(value, kind))
    source = SOURCES.get(kind)
    found = [outcome(target, lambda p=p: p(target, column)) for p in (paths.fit, paths.predict, paths.grpc)]
    assert found[0] in allowed(value, source, target)
    assert found == [found[0]] * 3
    value = in_json(value)
    source = "float64" if isinstance(value, float) else None
    assert outcome(target, lambda: paths.rest(target, value)) in allowed(value, source, target)


@pytest.mark.slow
@given(st.data(), st.text("a \0é\n😀", max_size=5))
def test_text_arrives_whole_by_every_path(paths, data, text):
    kinds = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary(len(text.encode()))]
    kind = data.draw(st.sampled_from(kinds[: 5 if text else 4]))
    forms = [pa.array([text], pa.string_view()), [text], [[text]], np.array([text], object)]
    if not text.endswith("\0"):  # NumPy's own texts cannot
        forms += [np.array([text]), np.array([text.encode()]), [np.array([text])]]
    column = data.draw(column_of(text.encode(), kind) | st.sampled_from(forms))
    assert paths.fit("string", column) == paths.grpc("string", column) == [[text.encode()]]
    assert paths.predict("string", column) == [text]
    encoded = {"b64": base64.b64encode(text.encode()).decode()}
    assert paths.rest("string", text) == paths.rest("string", encoded) == [[text]]
    filled = to_numpy(pa.array([[None], []], pa.list_(kind)), ColumnSpec("c", "string", (1,), text, text))
    assert filled.tolist() == [[text], [text]]


@pytest.fixture(scope="module")
def of_examples(tmp_path_factory):
    def parse(inputs):
        features = {name: tf.io.FixedLenFeature([], name) for name in ("float32", "int64")}
        parsed = tf.io.parse_example(inputs, features)
        scores = tf.stack([parsed["float32"]], 1)
        return {"scores": scores, "classes": tf.strings.as_string(parsed["int64"])[:, None]}

    folder = save(tmp_path_factory.mktemp("examples"), serving_default=(parse, spec("string")))
    scorer = plan_scoring(saved_model_of(folder), table_source({"float32": [0], "int64": [0]}))
    with served(folder) as server:
        yield scorer, server


@settings(max_examples=100)
@given(st.data(), numbers(), st.sampled_from(["float32", "int64"]))
def test_a_number_arrives_alike_in_an_example(of_examples, data, number, target):
    (scorer, server), (value, kind), row = of_examples, number, {"float32": [0], "int64": [0]}
    rows = table_source(row | {target: data.draw(column_of(value, kind))}).table.to_batches()[0]

    def picked(label, score):
        return int(label) if target == "int64" else score

    source = SOURCES.get(kind)
    found = outcome(target, lambda: picked(*(each[0].as_py() for each in scorer.score(rows))))
    assert found in allowed(value, source, target)
    value = in_json(value)
    request = {"examples": [row | {target: value}]}
    found = outcome(target, lambda: picked(*server.rest(request, "classify")["results"][0][0]))
    assert found in allowed(value, "float64" if isinstance(value, float) else None, target)


@given(numbers())
def test_tfrecords_keep_what_a_float32_input_keeps(tmp_path_factory, number):
    value, kind = number
    folder = tmp_path_factory.mktemp("records") / "rows"
    column = pa.array(np.array([value], "float16")) if kind == pa.float16() else pa.array([value], kind)
    with contextlib.suppress(DataError):
        tk.write_tfrecords({"c": column}, folder)
    found = tk.read_tfrecords(folder)["c"][0].as_py() if (folder / "_SUCCESS").exists() else REFUSED
    assert found in [value, *(allowed(value, "float64", "float32") if pa.types.is_floating(kind) else [])]
