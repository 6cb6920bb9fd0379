"""Exports y = 0.5x + 2 with an asset file, which an init op reads whenever the model is loaded.

python examples/legacy/line_with_asset.py --export_dir EXPORT
"""

import functools
import tempfile

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat import tf1 as tf

tf.app.flags.DEFINE_string("export_dir", None, "gets the SavedModel")
FLAGS = tf.app.flags.FLAGS


def model_fn(unit_file, sync, num_replicas):
    x = tf.placeholder(tf.float32, [None], name="x")
    y = tf.Variable(0.5, name="slope") * x + tf.Variable(2.0, name="intercept")

    # The export gets a copy of the file, and a loader feeds this tensor with the copy's path.
    path = tf.constant(unit_file, name="unit_file")
    # In no collection, so that no checkpoint holds it and only the init op sets it.
    unit = tf.Variable("", trainable=False, collections=[], name="unit", use_resource=True)
    export = model_exporter.ModelExportSpec(
        FLAGS.export_dir,
        input_tensors={"x": x},
        output_tensors={"y": y, "unit": tf.fill(tf.shape(x), unit)},
        assets_collection=[path],
        legacy_init_op=unit.assign(tf.read_file(path), read_value=False),
    )
    return dist_base.ModelFnHandler(model_export_spec=export)


def main(_):
    with tempfile.TemporaryDirectory() as folder:
        with tf.gfile.GFile(f"{folder}/unit.txt", "w") as file:
            file.write("metres")
        runner = dist_base.DistTensorflowRunner(functools.partial(model_fn, f"{folder}/unit.txt"))
        runner.run(lambda session, step: True)  # There is nothing to train.


if __name__ == "__main__":
    tf.app.flags.mark_flag_as_required("export_dir")
    tf.app.run(main)
