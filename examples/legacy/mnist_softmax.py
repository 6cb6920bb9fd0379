"""Softmax regression on MNIST as a TaaS `dist_base` program, which writes its own summaries.

    export TF_MAX_STEPS=3000 TF_LOGDIR=LOGS
    python examples/legacy/mnist_softmax.py --data_dir FOLDER --export_dir EXPORT
    tensorkiln run -n 2 --ps 1 [--sync] examples/legacy/mnist_softmax.py --data_dir FOLDER --export_dir EXPORT

FOLDER holds the four gzipped idx files of the MNIST database, by Yann LeCun and Corinna Cortes
(CC BY-SA 3.0), from http://yann.lecun.com/exdb/mnist/ or one of its mirrors.
"""

import gzip

import numpy as np

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat import tf1 as tf

tf.app.flags.DEFINE_string("data_dir", None, "the folder with the idx files")
tf.app.flags.DEFINE_string("export_dir", None, "gets the SavedModel")
FLAGS, cfg = tf.app.flags.FLAGS, dist_base.cfg
BATCH = 100


def load(part):
    def read(name, header):
        with tf.gfile.GFile(f"{FLAGS.data_dir}/{part}-{name}-ubyte.gz", "rb") as file:
            return np.frombuffer(gzip.decompress(file.read()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784) / np.float32(255), read("labels-idx1", 8)


class Softmax:
    def model_fn(self, sync, num_replicas):
        self.images, self.digits = load("train")
        self.random, self.summarised = np.random.default_rng(cfg.task_index), 0

        self.image = tf.placeholder(tf.float32, [None, 784], name="image")
        self.digit = tf.placeholder(tf.int64, [None], name="digit")
        kernel = tf.get_variable("kernel", [784, 10], initializer=tf.zeros_initializer())
        offset = tf.get_variable("offset", [10], initializer=tf.zeros_initializer())
        logits = tf.nn.xw_plus_b(self.image, kernel, offset)
        loss = tf.losses.sparse_softmax_cross_entropy(self.digit, logits)
        self.accuracy = tf.reduce_mean(tf.cast(tf.nn.in_top_k(logits, self.digit, 1), tf.float32))

        step, optimizer = tf.train.get_or_create_global_step(), tf.train.AdagradOptimizer(0.01)
        if sync:
            optimizer = tf.train.SyncReplicasOptimizer(optimizer, num_replicas, num_replicas)
        self.update = optimizer.minimize(loss, step)

        self.summary = tf.summary.merge([tf.summary.scalar("loss", loss), tf.summary.histogram("w", kernel)])
        self.writer = tf.summary.FileWriter(cfg.logdir) if cfg.is_chief else None
        export = model_exporter.ModelExportSpec(FLAGS.export_dir, {"image": self.image}, {"logits": logits})
        return dist_base.ModelFnHandler(step, optimizer, export, {"accuracy": self.test}, summary_op=None)

    def train_fn(self, session, step):
        rows = self.random.integers(len(self.digits), size=BATCH)
        feed = {self.image: self.images[rows], self.digit: self.digits[rows]}
        if self.writer and step >= self.summarised + cfg.save_summaries_steps:
            self.writer.add_summary(session.run(self.summary, feed), step)
            self.summarised = step
        session.run(self.update, feed)
        return False

    def after_train(self, session):
        if self.writer:
            self.writer.close()

    def test(self, session):
        images, digits = load("t10k")
        return session.run(self.accuracy, {self.image: images, self.digit: digits})


def main(_):
    program = Softmax()
    metrics = dist_base.DistTensorflowRunner(program.model_fn, program.after_train).run(program.train_fn)
    if cfg.is_chief:
        print(f"Test accuracy: {metrics['accuracy']:.4f}")


if __name__ == "__main__":
    tf.app.flags.mark_flags_as_required(["data_dir", "export_dir"])
    tf.app.run(main)
