"""The values of a callback that a checkpoint can hold."""

import collections
import json
import random
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tensorkiln.train.callbacks import plain


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, float("inf"), "\udc80", b"\0", Path("a/b"), (1, ["list", []])],
        {(1, 2): {3}, "a": frozenset("b")},
        collections.defaultdict(list, a=[collections.Counter("aab"), collections.OrderedDict(z=1)]),
        collections.deque([np.float16(1), np.bool_(True), np.str_("é"), np.datetime64("2020")], 5),
        [np.eye(2).T[::-1], np.array(3), np.zeros((0, 2)), np.array(["ab"]), np.array([[1], "a"], object)],
        tf.constant([1.5], tf.bfloat16),
    ],
)
def test_plain_values_come_back_as_they_were(value):
    encoded = plain.encode(value)
    assert repr(plain.decode(json.loads(json.dumps(encoded.text)), encoded.arrays)) == repr(value)


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_generator_goes_on_where_another_stopped(make):
    first, second = make(1), make(2)
    encoded = plain.encode(first)
    assert plain.overwrite(second, plain.decode(encoded.text, encoded.arrays))
    assert first.random() == second.random()
