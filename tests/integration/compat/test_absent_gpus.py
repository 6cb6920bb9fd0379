import drivers
import pytest
from paths import SUPPORT

PROGRAM = """
import pytest
from tensorkiln.compat import tf1 as tf
from tensorkiln.errors import ArgumentError
from sessions_v1 import line, rows

model = line("model", train_distribute=tf.contrib.distribute.MirroredStrategy(num_gpus=2))
with pytest.raises(ArgumentError, match="names GPU:0, but TensorFlow sees 0 GPUs"):
    model.train(rows(), steps=1)
assert model.latest_checkpoint() is None
"""


@pytest.mark.slow
def test_mirroring_over_absent_gpus_is_refused_and_does_not_hang(tmp_path):
    drivers.finished(drivers.write(tmp_path / "job.py", PROGRAM), PYTHONPATH=SUPPORT, CUDA_VISIBLE_DEVICES="")
