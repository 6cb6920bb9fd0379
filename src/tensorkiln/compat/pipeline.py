"""TensorFlowOnSpark's Spark ML stages: `TFEstimator` on `TFCluster`, and `TFModel` on tensorkiln's scoring."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tensorkiln.spark.extra import no_pyspark

try:
    from pyspark.ml import Estimator, Model
    from pyspark.ml.param import Param, Params, TypeConverters
    from pyspark.sql import functions
except ModuleNotFoundError as error:
    raise no_pyspark(__name__) from error

from tensorkiln.compat import TFCluster, TFParallel
from tensorkiln.compat._spark_nodes import Namespace
from tensorkiln.data.columns.nesting import listed, nearest
from tensorkiln.data.columns.profile import require_column
from tensorkiln.driver.trained import saved_model_of
from tensorkiln.errors import ArgumentError, TensorkilnError
from tensorkiln.ml.params import accessors
from tensorkiln.scoring.frames import score_frame
from tensorkiln.scoring.scorer import Choice, Scorer
from tensorkiln.spark.plans import quoted, select_as_collected
from tensorkiln.storage import SavedModelCopy, TemporaryFolder

_SHARED_DEFAULTS: dict[str, Any] = {
    "input_mapping": {},
    "batch_size": 100,
    "model_dir": None,
    "export_dir": None,
}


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
    """Makes a mixin with the parameter `name`, and `set` and `get` methods for `title`."""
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
HasBatchSize: Any = _has("BatchSize", "batch_size", _int, "rows in a batch")
HasClusterSize: Any = _has("ClusterSize", "cluster_size", _int, "the number of nodes")
HasDriverPSNodes: Any = _has(
    "DriverPSNodes", "driver_ps_nodes", _flag, "whether the servers run on the driver"
)
HasEpochs: Any = _has("Epochs", "epochs", _int, "how often the rows are fed")
HasExportDir: Any = _has("ExportDir", "export_dir", _text, "the SavedModel's folder")
HasGraceSecs: Any = _has(
    "GraceSecs", "grace_secs", _int, "passed to shutdown, which waits for the workers anyway"
)
HasInputMapping: Any = _has("InputMapping", "input_mapping", _dict, "from column to input tensor")
HasInputMode: Any = _has("InputMode", "input_mode", _input_mode, "always InputMode.SPARK")
HasMasterNode: Any = _has("MasterNode", "master_node", lambda name: name and _text(name), "the chief's role")
HasModelDir: Any = _has("ModelDir", "model_dir", _text, "the checkpoints' folder")
HasNumPS: Any = _has("NumPS", "num_ps", _int, "the number of parameter servers", HasDriverPSNodes)
HasOutputMapping: Any = _has("OutputMapping", "output_mapping", _dict, "from output tensor to column")
HasProtocol: Any = _has("Protocol", "protocol", _text, "for the node's function to read")
HasReaders: Any = _has("Readers", "readers", _int, "for the node's function to read")
HasSignatureDefKey: Any = _has("SignatureDefKey", "signature_def_key", _text, "the signature to call")
HasSteps: Any = _has("Steps", "steps", _int, "for the node's function to read")
HasTagSet: Any = _has("TagSet", "tag_set", _text, "the SavedModel's tags, with commas between")
HasTensorboard: Any = _has("Tensorboard", "tensorboard", _flag, "whether to start TensorBoard")
HasTFRecordDir: Any = _has("TFRecordDir", "tfrecord_dir", _text, "for the node's function to read")

__all__ = ["Namespace", "TFEstimator", "TFModel", "TFParams", "TFTypeConverters"]
__all__ += [name for name in dir() if name.startswith("Has")]


class TFParams(Params):
    args: Any = None

    def merge_args_params(self) -> Any:
        """Returns a copy of the arguments, in which each parameter has its value."""
        merged = copy.copy(self.args)
        vars(merged).update(
            {each.name: self.getOrDefault(each) for each in self.params if self.isDefined(each)}
        )
        return merged


class TFModel(
    Model,
    TFParams,
    HasInputMapping,
    HasOutputMapping,
    HasBatchSize,
    HasModelDir,
    HasExportDir,
    HasSignatureDefKey,
    HasTagSet,
):
    """Gives only the output columns, in the order of their tensors' names."""

    def __init__(self, tf_args: Any) -> None:
        super().__init__()
        self.args = Namespace(tf_args)
        self._setDefault(**_SHARED_DEFAULTS, output_mapping={}, signature_def_key=None, tag_set=None)

    def _transform(self, dataset: Any) -> Any:
        inputs, outputs = _mapping(self, "Input", dataset), dict(sorted(_mapping(self, "Output").items()))
        scorer, saved = self._scorer(list(inputs.values()), list(outputs))
        tensors = {spec.column: name for name, spec in scorer.inputs.items()}
        inputs = {
            column: name if name in scorer.inputs else tensors.get(name, name)
            for column, name in inputs.items()
        }
        for kind, names, known in (
            ("input", inputs.values(), scorer.inputs),
            ("output", outputs, scorer.outputs),
        ):
            for name in names:
                if name not in known:
                    raise ArgumentError(f"The model has no {kind} {name!r}. {nearest(name, known)}")
        if unfed := scorer.inputs.keys() - inputs.values():
            raise ArgumentError(
                f"No column feeds the model's input {listed(sorted(unfed))}. Add it to the mapping."
            )
        # Under a name that no output can have.
        specs = {
            tensor: dataclasses.replace(scorer.inputs[tensor], column=f" {tensor}")
            for tensor in inputs.values()
        }
        rows = select_as_collected(dataset, {name: f" {tensor}" for name, tensor in inputs.items()})
        scored = score_frame(dataclasses.replace(scorer, inputs=specs).judged(), saved, rows)
        columns = {
            name: functions.col(quoted(field.name))
            for name, field in zip(scorer.outputs, scorer.schema, strict=True)
        }
        return scored.select(
            [
                (
                    functions.array(columns[name]) if scorer.outputs[name].shape == (1,) else columns[name]
                ).alias(column)
                for name, column in outputs.items()
            ]
        )

    def _scorer(self, inputs: list[str], outputs: list[str]) -> tuple[Scorer, SavedModelCopy]:
        key, tags = (
            self.getSignatureDefKey(),
            tuple(tag.strip() for tag in (self.getTagSet() or "serve").split(",")),
        )
        if not (self.getExportDir() or self.getModelDir()) or (key and not self.getExportDir()):
            raise ArgumentError("TFModel needs an export_dir, or a model_dir and no signature_def_key.")
        saved = None
        if self.getExportDir():
            saved = saved_model_of(self.getExportDir())
            if key:
                return Scorer.of(saved, self.getBatchSize(), Choice(key, tags), offered=inputs), saved
            # Used as it is where it can be: an export of TensorFlow 2 does not list its variables for a Saver.
            with contextlib.suppress(TensorkilnError):
                scorer = Scorer.of(
                    saved, self.getBatchSize(), Choice("serving_default", tags), offered=inputs
                )
                if set(inputs) in (set(scorer.inputs), set(scorer.columns)) and scorer.outputs.keys() >= set(
                    outputs
                ):
                    return scorer, saved
        from tensorkiln.compat._graph.named_tensors import export_by_names

        # Without a signature, the mappings name tensors of the graph.
        files = export_by_names(
            saved.files.path if saved else None, tags, self.getModelDir(), inputs, outputs
        )
        made = SavedModelCopy(TemporaryFolder(files), "of TFModel")
        return Scorer.of(made, self.getBatchSize()), made


class TFEstimator(
    Estimator,
    TFParams,
    HasInputMapping,
    HasClusterSize,
    HasNumPS,
    HasInputMode,
    HasMasterNode,
    HasProtocol,
    HasGraceSecs,
    HasTensorboard,
    HasModelDir,
    HasExportDir,
    HasTFRecordDir,
    HasBatchSize,
    HasEpochs,
    HasReaders,
    HasSteps,
):
    """Feeds the mapped columns, in the order of their names, to `train_fn(args, ctx)` on every node."""

    def __init__(
        self, train_fn: Callable[[Any, Any], Any], tf_args: Any, export_fn: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__()
        self.train_fn, self.args, self.export_fn = train_fn, Namespace(tf_args), export_fn
        self._setDefault(**_SHARED_DEFAULTS, cluster_size=1, num_ps=0, driver_ps_nodes=False, input_mode=1)
        self._setDefault(
            protocol="grpc", tensorboard=False, tfrecord_dir=None, epochs=1, readers=1, steps=1000
        )
        self._setDefault(grace_secs=30, master_node="chief")

    def _fit(self, dataset: Any) -> TFModel:
        sc, export_fn = dataset.sparkSession.sparkContext, self.export_fn
        rows = select_as_collected(
            dataset, {name: name for name in sorted(_mapping(self, "Input", dataset))}
        ).rdd
        if export_fn and not self.getExportDir():
            raise ArgumentError("`export_fn` needs an export_dir. Call setExportDir.")
        if self.getEpochs() < 1:
            raise ArgumentError(f"epochs is {self.getEpochs()}. Feed the rows at least once.")
        arguments = self.args.argv or self.merge_args_params()
        # Only TensorFlow 1 programs have an export_fn, and their chief was worker 0.
        chief = None if export_fn and not self.isSet("master_node") else self.getMasterNode()
        cluster = TFCluster.run(
            sc,
            self.train_fn,
            arguments,
            self.getClusterSize(),
            self.getNumPS(),
            self.getTensorboard(),
            TFCluster.InputMode.SPARK,
            self.getModelDir(),
            self.getDriverPSNodes(),
            chief,
        )
        cluster.train(rows, self.getEpochs())
        cluster.shutdown(grace_secs=self.getGraceSecs())
        if export_fn:
            TFParallel.run(sc, lambda given, ctx: export_fn(given), arguments, 1)
        return self._copyValues(TFModel(self.args))


def _mapping(stage: Any, side: str, dataset: Any = None) -> dict[str, str]:
    mapping = getattr(stage, f"get{side}Mapping")()
    if not mapping:
        raise ArgumentError(f"{type(stage).__name__} has no {side.lower()} mapping. Call set{side}Mapping.")
    for column in mapping if dataset is not None else ():
        require_column(column, dataset.columns, {})
    return mapping
