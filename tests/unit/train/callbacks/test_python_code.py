"""The description by which Python code is shown to be the same."""

import functools

import pytest

from tensorkiln.train.callbacks.python_code import Description

SOURCE = """
import math, os, numpy as np
RATES = {"first": [0.1]}

def helper(epoch):
    return RATES["first"][0] * math.cos(epoch) * np.exp(1)

class Decay:
    power = 2

    def __call__(self, epoch, floor=0.5):
        return max(floor, sum(helper(each) ** self.power for each in range(epoch)))
"""


def described(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return Description(functools.partial(names["Decay"](), 3))


@pytest.mark.parametrize(
    "edit",
    [
        ("0.1", "0.2"),
        ("cos", "sin"),
        ("exp", "log"),
        ("= 2", "= 3"),
        ("0.5", "0.6"),
        ("max", "min"),
        ("**", "*"),
    ],
)
def test_any_edit_of_python_code_changes_its_description(edit):
    assert described(SOURCE).is_whole
    assert described(SOURCE).digest == described("# A note\n" + SOURCE.replace("each", "one")).digest
    assert described(SOURCE).digest != described(SOURCE.replace(*edit)).digest


@pytest.mark.parametrize(
    "read", ['open("f").read()', 'os.environ["R"]', 'np.load("f")', "np.random.rand()", 'getattr(os, "x")']
)
def test_code_that_may_read_anything_else_is_not_wholly_described(read):
    assert not described(SOURCE.replace("np.exp(1)", read)).is_whole
