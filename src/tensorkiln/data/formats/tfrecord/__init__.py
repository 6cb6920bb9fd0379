"""Converts between Arrow and TFRecord files of Examples or SequenceExamples, with neither TensorFlow nor a jar."""

from tensorkiln.data.formats.tfrecord.compression import is_tfrecord
from tensorkiln.data.formats.tfrecord.dataset import tfrecord_set

__all__ = ["is_tfrecord", "tfrecord_set"]
