"""One checkpoint: what it holds, and that any damage shows."""

import json
import math
import tempfile
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from paths import FIXTURES

from tensorkiln.errors import ArgumentError, StorageError
from tensorkiln.runs import Checkpoint, DamagedError, RunFolder, read_checkpoint, write_checkpoint

DTYPES = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))

# What tests/fixtures/checkpoint-v1 was written from. Never write that fixture again.
VERSION_1 = Checkpoint(
    "frozen",
    7,
    {"epoch": 1, "history": {"loss": [0.1, math.inf]}, "note": "é"},
    {
        "dense/kernel": np.arange(6, dtype="<f4").reshape(2, 3) / 4,
        "flags": np.array([True, False, True]),
        "iterations": np.array(7, "<i8"),
        "empty": np.zeros((0, 2), "<f8"),
        "half": np.array([1.5, -2], ml_dtypes.bfloat16),
    },
)


def exactly(checkpoint):
    held = [(name, a.dtype, a.shape, a.tobytes()) for name, a in checkpoint.arrays.items()]
    return checkpoint.run, checkpoint.step, repr(checkpoint.state), held


@given(st.dictionaries(st.text(), ARRAYS, max_size=4), st.lists(st.floats() | st.integers() | st.text()))
def test_everything_round_trips(held, values):
    checkpoint = Checkpoint("a", 3, {"values": values}, {name: array.T for name, array in held.items()})
    with tempfile.TemporaryDirectory() as path:
        write_checkpoint(path, checkpoint)
        assert exactly(read_checkpoint(path)) == exactly(checkpoint)


def test_version_1_stays_readable():
    assert exactly(read_checkpoint(FIXTURES / "checkpoint-v1")) == exactly(VERSION_1)


def test_writing_copies_no_array(tmp_path):
    weights = np.ones(2_000_000, np.float32)
    tracemalloc.start()
    try:
        write_checkpoint(tmp_path, Checkpoint("a", 1, {}, {"w": weights}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 4


@pytest.mark.parametrize(
    ("state", "held"), [({"a": {1}}, {}), ({}, {"a": np.array([None])}), ({}, {"a": np.array(["x"])})]
)
def test_what_would_need_pickle_is_refused(tmp_path, state, held):
    with pytest.raises(ArgumentError):
        write_checkpoint(tmp_path / "a", Checkpoint("a", 1, state, held))
    assert not list(tmp_path.iterdir())


def test_a_flip_in_any_byte_is_damage(tmp_path):
    write_checkpoint(tmp_path, VERSION_1)
    for file in tmp_path.iterdir():
        data = file.read_bytes()
        for at in range(len(data)):
            file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
            with pytest.raises(DamagedError):
                read_checkpoint(tmp_path)
        file.write_bytes(data)


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 2), st.sampled_from(["manifest.json", "arrays.bin"])),
        st.tuples(st.sampled_from(["flip", "truncate", "extend", "remove"]), st.integers(0, 10_000)),
        min_size=1,
    )
)
def test_the_newest_undamaged_checkpoint_is_used_or_none_at_all(harms):
    with tempfile.TemporaryDirectory() as path:
        for step in range(3):
            RunFolder(path).save(Checkpoint("a", step, {}, {"w": np.full(9, step)}), keep=3)
        commits = sorted(Path(path, "checkpoints").iterdir())
        for (step, name), (harm, number) in harms.items():
            file = commits[step] / name
            data = bytearray(file.read_bytes())
            at = number % len(data)
            if harm == "flip":
                data[at] ^= 1 << number % 8
            file.write_bytes({"truncate": data[:at], "extend": data + b"\n"}.get(harm, data))
            if harm == "remove":
                file.unlink()
        if whole := {0, 1, 2} - {step for step, _ in harms}:
            assert RunFolder(path).latest().arrays["w"].tolist() == [max(whole)] * 9
        else:
            with pytest.raises(StorageError, match="No checkpoint of the run is whole"):
                RunFolder(path).latest()


def test_a_newer_format_is_not_skipped_as_damage(tmp_path):
    for step in (1, 2):
        RunFolder(tmp_path).save(Checkpoint("a", step, {}, {}), keep=2)
    body = json.dumps({"version": 3}).encode()
    newest = max(tmp_path.glob("checkpoints/*/manifest.json"))
    newest.write_bytes(b'{"crc32": "%08x", "checkpoint": %b}\n' % (zlib.crc32(body), body))
    with pytest.raises(StorageError, match=r"format version 3.*Upgrade tensorkiln"):
        RunFolder(tmp_path).latest()
