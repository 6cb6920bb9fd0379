"""A TaaS `Experiment` around a DNNRegressor, which FeedFnHook feeds. Every fifth row is held out.

    TF_MAX_STEPS=2000 python examples/legacy/housing_experiment.py --data_dir FOLDER --export_dir EXPORT

FOLDER holds housing.csv: the California data of Pace and Barry (1997), as edited for ageron/handson-ml2. The
export takes tf.Examples with the raw FEATURES, and gives a value in units of $100,000.
"""

import csv

import numpy as np

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat import tf1 as tf

tf.app.flags.DEFINE_string("data_dir", None, "the folder with housing.csv")
tf.app.flags.DEFINE_string("export_dir", None, "gets the SavedModel")
FLAGS = tf.app.flags.FLAGS
FEATURES = ["longitude", "latitude", "housing_median_age", "total_rooms", "population", "median_income"]
LABEL, DOLLARS, BATCH = "median_house_value", 100_000, 128


def load():
    with tf.gfile.GFile(f"{FLAGS.data_dir}/housing.csv") as file:
        rows = [[row[name] for name in (*FEATURES, LABEL)] for row in csv.DictReader(file)]
    table = np.array(rows, "float32")
    table[:, -1] /= DOLLARS
    return np.delete(table, np.s_[::5], axis=0), table[::5]


def standardised(name, values):
    mean, spread = float(values.mean()), float(values.std())
    return tf.contrib.layers.real_valued_column(name, normalizer=lambda x: (x - mean) / spread)


def input_fn():
    """Each call is in a new graph, so the hooks feed these by name."""
    features = {name: tf.placeholder(tf.float32, [None], name) for name in FEATURES}
    return features, tf.placeholder(tf.float32, [None], LABEL)


def feed(rows):
    return {f"{name}:0": values for name, values in zip((*FEATURES, LABEL), rows.T, strict=True)}


def main(_):
    train, test = load()
    random = np.random.default_rng(dist_base.cfg.task_index)
    columns = [standardised(name, train[:, place]) for place, name in enumerate(FEATURES)]
    regressor = tf.contrib.learn.DNNRegressor(
        feature_columns=columns,
        hidden_units=[64, 32],
        model_dir=dist_base.cfg.logdir,
        config=tf.contrib.learn.RunConfig(tf_random_seed=0),
    )
    experiment = dist_base.Experiment(
        regressor,
        input_fn,
        input_fn,
        eval_metrics={"rmse": tf.metrics.root_mean_squared_error},
        eval_steps=1,
        train_monitors=[tf.train.FeedFnHook(lambda: feed(random.choice(train, BATCH)))],
        eval_hooks=[tf.train.FeedFnHook(lambda: feed(test))],
        model_export_spec=model_exporter.ModelExportSpec(FLAGS.export_dir, features=columns),
    )
    metrics = experiment.run()
    if dist_base.cfg.is_chief:
        print(f"Held-out RMSE: {metrics['rmse'] * DOLLARS:.0f}")


if __name__ == "__main__":
    tf.app.flags.mark_flags_as_required(["data_dir", "export_dir"])
    tf.app.run(main)
