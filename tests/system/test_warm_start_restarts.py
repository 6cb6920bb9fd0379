"""A warm start that loses a worker ends as one that does not."""

import os

import keras
import numpy as np
import pytest
from linear import weights
from nightly import MONDAY, TUESDAY, embedding, fit

from tensorkiln.api.result import unwrapped


@pytest.mark.slow
def test_a_lost_worker_changes_neither_weights_nor_vocabulary(tmp_path):
    def exit_once(epoch, logs):
        """Before the first checkpoint, and again after it."""
        if not (tmp_path / str(epoch)).exists():
            (tmp_path / str(epoch)).touch()
            os._exit(9)

    old = fit(embedding, MONDAY)
    shared = {"rate": 0.1, "epochs": 2, "batch_size": 5, "checkpoint_steps": 1}
    calm = fit(embedding, TUESDAY, old, **shared)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=exit_once)]
    shaken = fit(embedding, TUESDAY, old, model_dir=tmp_path / "run", callbacks=callbacks, **shared)
    assert (tmp_path / "0").exists() and (tmp_path / "1").exists()
    assert np.array_equal(weights(shaken), weights(calm))
    assert unwrapped(shaken).snapshot().tables == unwrapped(calm).snapshot().tables
