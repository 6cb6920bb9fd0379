"""Hands the training loop its batches, from a shard or a tf.data.Dataset."""
