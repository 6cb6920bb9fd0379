"""Matrix factorisation with clipped gradients as a TaaS `dist_base` program. Every tenth rating is held out.

    TF_MAX_STEPS=3000 python examples/legacy/factorisation.py --data_dir FOLDER --export_dir EXPORT

FOLDER holds ratings.csv of ml-latest-small, from https://grouplens.org/datasets/movielens/, which states its
terms. The ratings are the MovieLens users', collected by GroupLens: F. Maxwell Harper and Joseph A. Konstan,
"The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
"""

import numpy as np

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat import tf1 as tf

tf.app.flags.DEFINE_string("data_dir", None, "the folder with ratings.csv")
tf.app.flags.DEFINE_string("export_dir", None, "gets the SavedModel")
tf.app.flags.DEFINE_integer("factors", 16, "for each user and each film")
tf.app.flags.DEFINE_float("learning_rate", 0.05, "of plain gradient descent, on the sum over a batch")
tf.app.flags.DEFINE_float("clip_norm", 10.0, "the most that a step's gradients may measure together")
FLAGS = tf.app.flags.FLAGS
BATCH, PENALTY = 256, 0.1


def embed(name, ids, known):
    """The factors and the bias of each id. Ids that training has not seen share a last row."""
    known = np.unique(known).astype("int64")
    places = tf.lookup.KeyValueTensorInitializer(known, np.arange(len(known)))
    rows = tf.lookup.StaticHashTable(places, len(known)).lookup(ids)
    start = tf.truncated_normal_initializer(stddev=0.02)
    found = tf.gather(tf.get_variable(name, [len(known) + 1, FLAGS.factors + 1], initializer=start), rows)
    return found[:, 1:], found[:, 0]


class Factorisation:
    def model_fn(self, sync, num_replicas):
        with tf.gfile.GFile(f"{FLAGS.data_dir}/ratings.csv") as file:
            table = np.loadtxt(file.readlines(), delimiter=",", skiprows=1, usecols=(0, 1, 2))
        self.train, self.test = np.delete(table, np.s_[::10], axis=0), table[::10]
        self.random = np.random.default_rng(dist_base.cfg.task_index)

        tf.set_random_seed(0)
        user, film = (tf.placeholder(tf.int64, [None], name) for name in ("user", "film"))
        rating = tf.placeholder(tf.float32, [None], "rating")
        self.columns = user, film, rating
        tastes, user_bias = embed("users", user, self.train[:, 0])
        traits, film_bias = embed("films", film, self.train[:, 1])
        guess = tf.reduce_sum(tastes * traits, 1) + user_bias + film_bias + self.train[:, 2].mean()
        self.rmse = tf.sqrt(tf.losses.mean_squared_error(rating, guess))
        tf.summary.scalar("rmse", self.rmse)  # The runner computes it from what the training step feeds.
        loss = tf.nn.l2_loss(guess - rating) + PENALTY * (tf.nn.l2_loss(tastes) + tf.nn.l2_loss(traits))

        step = tf.contrib.framework.get_or_create_global_step()
        optimizer = tf.train.GradientDescentOptimizer(FLAGS.learning_rate)
        if sync:
            optimizer = tf.train.SyncReplicasOptimizer(optimizer, num_replicas, num_replicas)
        weights = tf.trainable_variables()
        clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), FLAGS.clip_norm)
        self.update = optimizer.apply_gradients(list(zip(clipped, weights, strict=True)), step)

        inputs = {"user": user, "film": film}
        export = model_exporter.ModelExportSpec(FLAGS.export_dir, inputs, {"rating": guess})
        metrics = {"rmse": lambda session: session.run(self.rmse, self.feed(self.test))}
        return dist_base.ModelFnHandler(step, optimizer, export, metrics)

    def feed(self, rows):
        return dict(zip(self.columns, rows.T, strict=True))

    def train_fn(self, session, step):
        session.run(self.update, self.feed(self.random.choice(self.train, BATCH)))
        return False


def main(_):
    program = Factorisation()
    metrics = dist_base.DistTensorflowRunner(program.model_fn).run(program.train_fn)
    if dist_base.cfg.is_chief:
        print(f"Held-out RMSE: {metrics['rmse']:.4f}")


if __name__ == "__main__":
    tf.app.flags.mark_flags_as_required(["data_dir", "export_dir"])
    tf.app.run(main)
