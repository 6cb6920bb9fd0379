"""Node functions in TensorFlowOnSpark's style. Each leaves what it saw in the folder `args["out"]`."""

import json
import os
import time
from pathlib import Path

from tensorkiln.compat import TFNode


def report(args, ctx, value):
    Path(args["out"], f"{ctx.executor_id}.json").write_text(json.dumps(value))


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def collect(args, ctx):
    feed, rows = TFNode.DataFeed(ctx.mgr), []
    while ctx.job_name == "ps":
        time.sleep(60)
    while not feed.should_stop():
        rows += feed.next_batch(args.get("batch", 7))
        if len(rows) >= args.get("stop_at", float("inf")) and ctx.task_index == 0:
            feed.terminate()
        if args.get("fail") == "during" and rows:
            raise KeyError("in the middle")
        if args.get("fail") == "kill" and rows:
            os.kill(os.getpid(), 9)
    if args.get("fail") == "after":
        raise KeyError("at the export")
    report(args, ctx, rows)


def square(args, ctx):
    feed = ctx.get_data_feed(train_mode=False)
    while not feed.should_stop():
        feed.batch_results([1 / row if args.get("invert") else row * row for row in feed.next_batch(10)])


def describe(args, ctx):
    names = (
        "job_name",
        "task_index",
        "worker_num",
        "num_workers",
        "cluster_spec",
        "defaultFS",
        "working_dir",
    )
    seen = {name: getattr(ctx, name) for name in names} | {"config": json.loads(os.environ["TF_CONFIG"])}
    report(args, ctx, seen | {"held": ctx.tmp_socket.getsockname()[1]})
    ctx.release_port()
    while ctx.job_name in ("ps", "evaluator") or len(list(Path(args["out"]).iterdir())) < args["nodes"]:
        time.sleep(0.05)


def wait_for_a_file(args, ctx):
    while not Path(args["out"], "go").exists():
        time.sleep(0.05)


def train_a_line(args, ctx):
    """TensorFlow 1 style: y = 2x + 1, exported from a finalised graph."""
    from tensorkiln.compat import tf1 as tf

    x, y = tf.placeholder(tf.float32, [None, 1], "x"), tf.placeholder(tf.float32, [None])
    guess = tf.identity(tf.Variable(0.0) * x + tf.Variable(0.0), "guess")
    step = tf.train.GradientDescentOptimizer(0.3).minimize(tf.reduce_mean(tf.square(guess[:, 0] - y)))
    start, saver = tf.global_variables_initializer(), tf.train.Saver()
    tf.get_default_graph().finalize()
    feed = ctx.get_data_feed(input_mapping=args.input_mapping)
    with tf.Session() as session:
        session.run(start)
        while (batch := feed.next_batch(args.batch_size))["y"]:
            session.run(step, {x: [[value] for value in batch["x"]], y: batch["y"]})
        saver.save(session, f"{args.model_dir}/model")
        signature = {
            "inputs": {"value": x},
            "outputs": {"line": guess},
            "method_name": "tensorflow/serving/predict",
        }
        ctx.export_saved_model(
            session, ctx.absolute_path(args.export_dir), "serve,mine", {"score": signature}
        )
