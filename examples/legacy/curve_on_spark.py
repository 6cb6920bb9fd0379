"""A TensorFlowOnSpark program: an RDD feeds three workers, which fit y = x^2 on one parameter server.

    python examples/legacy/curve_on_spark.py

The noise has a standard deviation of 0.05, so no model can expect a mean squared error below 0.0025.
"""

import argparse

import numpy as np
from pyspark.sql import SparkSession

from tensorkiln.compat import TFCluster, TFNode


def points(count, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (count, 1))
    return x, x**2 + random.normal(0, 0.05, x.shape)


def main_fun(args, ctx):
    from tensorkiln.compat import tf1 as tf

    cluster, server = ctx.start_cluster_server(0, args.rdma)
    if ctx.job_name == "ps":
        server.join()

    own = f"/job:worker/task:{ctx.task_index}"
    with tf.device(tf.train.replica_device_setter(worker_device=own, cluster=cluster)):
        tf.set_random_seed(0)
        x, y = tf.placeholder(tf.float32, [None, 1]), tf.placeholder(tf.float32, [None, 1])
        slopes = tf.Variable(tf.random_normal([1, 10]))
        hidden = tf.nn.relu(tf.matmul(x, slopes) + tf.Variable(tf.fill([10], 0.1)))
        guess = tf.matmul(hidden, tf.Variable(tf.random_normal([10, 1], stddev=0.3))) + tf.Variable(0.0)
        loss = tf.reduce_mean(tf.square(guess - y))
        step = tf.train.get_or_create_global_step()
        train_op = tf.train.AdamOptimizer(args.learning_rate).minimize(loss, step)

    is_chief = ctx.task_index == 0
    # With only itself and the server in view, a worker does not depend on the others' staying.
    config = tf.ConfigProto(device_filters=["/job:ps", own])
    manager = tf.train.SessionManager(ready_op=tf.report_uninitialized_variables(), recovery_wait_secs=0.2)
    if is_chief:
        session = manager.prepare_session(server.target, tf.global_variables_initializer(), config=config)
    else:
        session = manager.wait_for_session(server.target, config, max_wait_secs=300)

    feed = TFNode.DataFeed(ctx.mgr)
    while not feed.should_stop():
        if batch := feed.next_batch(args.batch_size):
            session.run(train_op, dict(zip((x, y), zip(*batch, strict=True), strict=True)))

    if is_chief:
        error, steps = session.run([loss, step], dict(zip((x, y), points(1000, seed=1), strict=True)))
        print(f"The variables are on {slopes.device}, after {steps} steps of all workers")
        print(f"Mean squared error: {error:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=50)
    parser.add_argument("--learning_rate", type=float, default=0.005)
    parser.add_argument("--rdma", action="store_true")
    args = parser.parse_args()

    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    sc = SparkSession.builder.master("local[4]").config(map=quiet).getOrCreate().sparkContext
    sc.setLogLevel("ERROR")
    rows = sc.parallelize(list(zip(*points(3000, seed=0), strict=True)), 1)

    cluster = TFCluster.run(sc, main_fun, args, 4, 1, False, TFCluster.InputMode.SPARK)
    cluster.train(rows, args.epochs)
    cluster.shutdown()
    sc.stop()
