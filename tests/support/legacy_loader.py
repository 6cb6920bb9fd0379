"""Calls SavedModels in a process that has only TensorFlow. A line in is a request, and a line out its answer."""

import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf


def call(folder, inputs, signature):
    with tf.Graph().as_default(), tf.Session() as session, np.load(inputs, allow_pickle=False) as arrays:
        found = tf.saved_model.load(session, ["serve"], folder).signature_def[signature]
        assert set(found.inputs) == set(arrays), found
        values = {name: arrays[name] for name in arrays}
        # Records come as hexadecimal text, because NumPy drops a string's trailing zero bytes.
        values |= {
            name: [*map(bytes.fromhex, each)] for name, each in values.items() if each.dtype.kind == "U"
        }
        feed = {found.inputs[name].name: each for name, each in values.items()}
        outputs = session.run({name: each.name for name, each in found.outputs.items()}, feed)
    return {name: each.tolist() for name, each in outputs.items()}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(call(*json.loads(line)), default=bytes.decode), flush=True)
        assert "tensorkiln" not in sys.modules
