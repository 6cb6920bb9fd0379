"""Exports a model with two inputs and three outputs: a wall's area, its perimeter and the cost of painting it.

python examples/legacy/three_outputs.py --export_dir EXPORT
"""

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat import tf1 as tf

tf.app.flags.DEFINE_string("export_dir", None, "gets the SavedModel")
FLAGS = tf.app.flags.FLAGS


def model_fn(sync, num_replicas):
    sides = {name: tf.placeholder(tf.float32, [None], name) for name in ("width", "height")}
    area = sides["width"] * sides["height"]
    outputs = {
        "area": area,
        "perimeter": 2 * (sides["width"] + sides["height"]),
        "cost": tf.Variable(4.0, name="price") * area + tf.Variable(5.0, name="fee"),
    }
    export = model_exporter.ModelExportSpec(FLAGS.export_dir, sides, outputs)
    return dist_base.ModelFnHandler(model_export_spec=export)


def main(_):
    dist_base.DistTensorflowRunner(model_fn).run(lambda session, step: True)  # There is nothing to train.


if __name__ == "__main__":
    tf.app.flags.mark_flag_as_required("export_dir")
    tf.app.run(main)
