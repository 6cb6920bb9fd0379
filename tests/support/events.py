"""Reads a run's events with TensorBoard's own reader."""

from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray


def read_events(model_dir):
    """For each tag, every (step, value) in the order written. The loader hides no repeats."""
    found = defaultdict(list)
    for path in sorted(Path(model_dir).glob("logs/*/*")):
        for event in EventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, make_ndarray(value.tensor)))
    return dict(found)


def assert_no_step_twice(model_dir):
    events = read_events(model_dir)
    assert events
    for tag, points in events.items():
        steps = [step for step, _ in points]
        assert steps == sorted(set(steps)), tag
