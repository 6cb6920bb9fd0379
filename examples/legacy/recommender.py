"""A list-wise recommender on `tf.estimator`, which evaluates two data sets at each checkpoint.

    python examples/ranking/prepare.py --data-dir MOVIELENS --output-dir LISTS
    python examples/legacy/recommender.py --data_dir LISTS --model_dir RUN --ema_decay 0.95

A second call with a higher --max_steps resumes. Evaluation uses the moving averages, and the export the last
weights. It needs tensorkiln's extra `legacy`.
"""

import functools

import recommender_model as network

from tensorkiln.compat import tf1 as tf
from tensorkiln.compat.estimator import EvalListener, LoadEMAHook

tf.flags.DEFINE_string("data_dir", None, "what examples/ranking/prepare.py wrote: a path or a URI")
tf.flags.DEFINE_string("model_dir", None, "gets the checkpoints, the summaries and export/")
tf.flags.DEFINE_integer("max_steps", 300, "in all, with those of earlier calls")
tf.flags.DEFINE_integer("check_steps", 150, "between checkpoints")
tf.flags.DEFINE_integer("batch_size", 64, "lists in a step")
tf.flags.DEFINE_integer("embedding_size", 16, "of each token, and of the LSTM over a title")
tf.flags.DEFINE_float("learning_rate", 0.005, "of Adam")
tf.flags.DEFINE_float("dropout", 0.1, "of the hidden layer")
tf.flags.DEFINE_float("ema_decay", 0, "of the weights' moving averages. With 0 there are none")
FLAGS = tf.flags.FLAGS


def lists(part, is_training=False):
    return functools.partial(network.input_fn, f"{FLAGS.data_dir}/{part}", FLAGS.batch_size, is_training)


def main(_):
    config = tf.estimator.RunConfig(
        tf_random_seed=0, save_checkpoints_steps=FLAGS.check_steps, keep_checkpoint_max=2
    )
    estimator = tf.estimator.Estimator(network.model_fn, FLAGS.model_dir, config, FLAGS.flag_values_dict())
    averages = [LoadEMAHook(FLAGS.model_dir, FLAGS.ema_decay)] if FLAGS.ema_decay else []
    listeners = {
        part: EvalListener(estimator, lists(part), name=part, hook=averages)
        for part in ("train", "evaluation")
    }

    estimator.train(lists("train", True), max_steps=FLAGS.max_steps, saving_listeners=[*listeners.values()])

    for part, listener in listeners.items():
        for metrics in listener.results:
            print(f"Step {metrics['global_step']}, {part}: {metrics['ordered_pairs']:.4f} of pairs in order")
    if config.is_chief:
        path = estimator.export_saved_model(f"{FLAGS.model_dir}/export", network.serving_input_fn)
        print(f"Export: {path.decode()}")


if __name__ == "__main__":
    tf.flags.mark_flags_as_required(["data_dir", "model_dir"])
    tf.app.run(main)
