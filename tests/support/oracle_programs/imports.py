"""The only lines that differ. A program is run as `python PROGRAM SIDE FAMILY FOLDER`."""

import sys

SIDE, FAMILY = sys.argv[1:3]
if (SIDE, FAMILY) == ("ours", "v1"):
    from tensorkiln.compat import tf1 as tf

    estimator = tf.estimator
elif FAMILY == "v1":
    import tensorflow.compat.v1 as tf

    tf.disable_v2_behavior()
    estimator = tf.estimator
elif SIDE == "ours":
    import tensorflow.compat.v1 as tf

    from tensorkiln.compat import estimator
else:
    import tensorflow.compat.v1 as tf
    from tensorflow import estimator

if FAMILY == "v1":
    optimizers = tf.train
elif SIDE == "ours":
    from tf_keras.optimizers import legacy as optimizers
else:
    from keras.optimizers import legacy as optimizers

__all__ = ["FAMILY", "SIDE", "estimator", "optimizers", "tf"]
