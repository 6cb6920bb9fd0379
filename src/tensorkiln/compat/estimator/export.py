"""`tf.estimator.export`: what an export takes, and what it gives."""

import abc
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.export import signature_of
from tensorkiln.compat._refusals import not_offered
from tensorkiln.errors import ArgumentError

__all__ = [
    "ClassificationOutput",
    "ExportOutput",
    "PredictOutput",
    "RegressionOutput",
    "ServingInputReceiver",
    "TensorServingInputReceiver",
    "build_parsing_serving_input_receiver_fn",
    "build_raw_serving_input_receiver_fn",
]
_Receiver = namedtuple("_Receiver", "features receiver_tensors receiver_tensors_alternatives")


def _named(tensors: Any, name: str, argument: str) -> dict[str, Any]:
    named = dict(tensors) if isinstance(tensors, Mapping) else {name: tensors}
    for key, tensor in named.items():
        if not tf.is_tensor(tensor):
            raise ArgumentError(f"`{argument}` must hold tensors, but {key!r} is {tensor!r}.")
    return named


class TensorServingInputReceiver(_Receiver):
    """An export's inputs, from which the model_fn gets `features` as it is."""

    def __new__(cls, features: Any, receiver_tensors: Any, receiver_tensors_alternatives: Any = None) -> Any:
        others = {
            name: _named(tensors, "input", "receiver_tensors_alternatives")
            for name, tensors in (receiver_tensors_alternatives or {}).items()
        }
        return super().__new__(
            cls, features, _named(receiver_tensors, "input", "receiver_tensors"), others or None
        )


class ServingInputReceiver(TensorServingInputReceiver):
    """An export's inputs, from which the model_fn gets a dict. A single tensor is named "feature"."""

    def __new__(cls, features: Any, receiver_tensors: Any, receiver_tensors_alternatives: Any = None) -> Any:
        features = _named(features, "feature", "features")
        return super().__new__(cls, features, receiver_tensors, receiver_tensors_alternatives)


def build_parsing_serving_input_receiver_fn(
    feature_spec: Mapping[str, Any], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    def receive() -> ServingInputReceiver:
        examples = tf.placeholder(tf.string, [default_batch_size], "input_example_tensor")
        return ServingInputReceiver(tf.io.parse_example(examples, feature_spec), {"examples": examples})

    return receive


def build_raw_serving_input_receiver_fn(
    features: Mapping[str, Any], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    def like(tensor: Any) -> Any:
        shape = None if tensor.shape.rank is None else [default_batch_size, *tensor.shape.as_list()[1:]]
        return tf.placeholder(tensor.dtype, shape, getattr(getattr(tensor, "op", None), "name", None))

    def receive() -> ServingInputReceiver:
        placeholders = {name: like(tensor) for name, tensor in features.items()}
        return ServingInputReceiver(dict(placeholders), placeholders)

    return receive


class ExportOutput(abc.ABC):
    @abc.abstractmethod
    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        """Builds the signature. Raises ValueError if these inputs do not suit its kind."""


class PredictOutput(ExportOutput):
    def __init__(self, outputs: Any) -> None:
        named = _named(outputs, "output", "outputs")
        self.outputs = {
            "/".join(key) if isinstance(key, tuple) else key: value for key, value in named.items()
        }

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        return signature_of(receiver_tensors, self.outputs)


class RegressionOutput(ExportOutput):
    def __init__(self, value: Any) -> None:
        if not (tf.is_tensor(value) and value.dtype.is_floating):
            raise ArgumentError(f"RegressionOutput takes a tensor of floats, but it got {value!r}.")
        self.value = value

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        return signature_of(_examples(receiver_tensors), {"outputs": self.value}, "regress")


class ClassificationOutput(ExportOutput):
    def __init__(self, scores: Any = None, classes: Any = None) -> None:
        has_scores = scores is None or (tf.is_tensor(scores) and scores.dtype.is_floating)
        has_classes = classes is None or (tf.is_tensor(classes) and classes.dtype == tf.string)
        if not (has_scores and has_classes) or (scores is None and classes is None):
            raise ArgumentError(
                "ClassificationOutput takes `scores` as floats, `classes` as strings, or both."
            )
        self.scores, self.classes = scores, classes

    def as_signature_def(self, receiver_tensors: Mapping[str, Any]) -> Any:
        outputs = {name: each for name, each in vars(self).items() if each is not None}
        return signature_of(_examples(receiver_tensors), outputs, "classify")


def _examples(inputs: Mapping[str, Any]) -> dict[str, Any]:
    if [tensor.dtype for tensor in inputs.values()] != [tf.string]:
        raise ArgumentError(
            "it takes one string input of tf.Examples. Use PredictOutput, or a parsing receiver"
        )
    return {"inputs": next(iter(inputs.values()))}


def __getattr__(name: str) -> Any:
    raise not_offered(f"tf.estimator.export.{name}")
