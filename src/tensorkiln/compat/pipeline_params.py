"""The `Has*` parameters of TensorFlowOnSpark's `pipeline`, and the arguments that they merge into."""

import argparse
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pyspark.ml.param import Param, Params, TypeConverters

from tensorkiln.credentials import safe_repr
from tensorkiln.errors import ArgumentError
from tensorkiln.ml.params import accessors


class TFTypeConverters:
    @staticmethod
    def toDict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"Expected a dict, but got {value!r}")
        return dict(value)


def _input_mode(value: Any) -> int:
    if TypeConverters.toInt(value) != 1:
        raise TypeError(
            "A pipeline feeds its DataFrame, so it needs InputMode.SPARK. For files, use TFCluster.run"
        )
    return 1


def _has(title: str, name: str, convert: Callable[[Any], Any], meaning: str, *bases: type) -> Any:
    """A mixin with the parameter `name`, and `set` and `get` methods for `title`."""
    members = {
        name: Param(Params._dummy(), name, meaning, convert),
        **accessors(title, name),
        "__doc__": meaning,
        "__module__": __name__,
    }
    return type(Params)(f"Has{title}", bases or (Params,), members)


_int, _text, _flag, _dict = (
    TypeConverters.toInt,
    TypeConverters.toString,
    TypeConverters.toBoolean,
    TFTypeConverters.toDict,
)
HasBatchSize = _has("BatchSize", "batch_size", _int, "rows in a batch")
HasClusterSize = _has("ClusterSize", "cluster_size", _int, "the number of nodes")
HasDriverPSNodes = _has("DriverPSNodes", "driver_ps_nodes", _flag, "whether the servers run on the driver")
HasEpochs = _has("Epochs", "epochs", _int, "how often the rows are fed")
HasExportDir = _has("ExportDir", "export_dir", _text, "the SavedModel's folder")
HasGraceSecs = _has("GraceSecs", "grace_secs", _int, "passed to shutdown, which waits for the workers anyway")
HasInputMapping = _has("InputMapping", "input_mapping", _dict, "from column to input tensor")
HasInputMode = _has("InputMode", "input_mode", _input_mode, "always InputMode.SPARK")
HasMasterNode = _has("MasterNode", "master_node", lambda name: name and _text(name), "the chief's role")
HasModelDir = _has("ModelDir", "model_dir", _text, "the checkpoints' folder")
HasNumPS = _has("NumPS", "num_ps", _int, "the number of parameter servers", HasDriverPSNodes)
HasOutputMapping = _has("OutputMapping", "output_mapping", _dict, "from output tensor to column")
HasProtocol = _has("Protocol", "protocol", _text, "for the node's function to read")
HasReaders = _has("Readers", "readers", _int, "for the node's function to read")
HasSignatureDefKey = _has("SignatureDefKey", "signature_def_key", _text, "the signature to call")
HasSteps = _has("Steps", "steps", _int, "for the node's function to read")
HasTagSet = _has("TagSet", "tag_set", _text, "the SavedModel's tags, with commas between")
HasTensorboard = _has("Tensorboard", "tensorboard", _flag, "whether to start TensorBoard")
HasTFRecordDir = _has("TFRecordDir", "tfrecord_dir", _text, "for the node's function to read")


@safe_repr
class Namespace:
    """Arguments as attributes, from a dict or an argparse.Namespace; or a list, which is kept as `argv`."""

    argv: list[str] | None = None

    def __init__(self, d: Any) -> None:
        if isinstance(d, list):
            self.argv = d
        elif isinstance(d, Mapping | argparse.Namespace | Namespace):
            vars(self).update(d if isinstance(d, Mapping) else vars(d))
        else:
            raise ArgumentError(
                f"`tf_args` is {d!r}. Pass an argparse.Namespace, a dict or a list of strings."
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self.argv or vars(self))

    def __eq__(self, other: object) -> bool:
        return (
            self.argv == other if isinstance(other, list) else vars(self) == getattr(other, "__dict__", None)
        )

    def __repr__(self) -> str:
        pairs = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return repr(self.argv) if self.argv else f"Namespace({pairs})"


class TFParams(Params):
    args: Any = None

    def merge_args_params(self) -> Any:
        """A copy of the arguments, in which each parameter has its value."""
        merged = copy.copy(self.args)
        vars(merged).update(
            {each.name: self.getOrDefault(each) for each in self.params if self.isDefined(each)}
        )
        return merged
