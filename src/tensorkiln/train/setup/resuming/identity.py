"""Computes the digests that must be unchanged for `resume="auto"` to continue a run."""

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.layers import ShardedEmbedding
from tensorkiln.model.analysis.effects import DRAWS, READS
from tensorkiln.model.analysis.nodes import is_stateful
from tensorkiln.model.graphs import all_nodes, batch_specs, trace
from tensorkiln.model.inputs import assembler, ready_for
from tensorkiln.model.keras_hooks import is_from_keras
from tensorkiln.model.layers import all_layers, is_unadapted, optimizers_of, table_layers, table_of
from tensorkiln.model.weights import read, replicated
from tensorkiln.train.replica import Replica
from tensorkiln.train.setup.resuming.resume import FROZEN, OPTIMIZER, VOCABULARIES
from tensorkiln.train.wired_model import WiredModel

_VOLATILE_ATTRIBUTES = {"seed", "seed2", "token", "shared_name", "config_proto"}
# The operations with state that take nothing from outside the graph but its variables and tables.
_SELF_CONTAINED = re.compile(
    r"Assign\w*VariableOp|Resource\w+|If|While|Case|StatefulPartitionedCall|CudnnRNN\w*|\w*Random\w+|TensorArray\w+"
    r"|Assert|CheckNumerics\w*|Print(V2)?|\w*Summary\w*"
)
_READS_UNDECLARED = re.compile(r"\w*PyFunc\w*|ReadFile|MatchingFiles")


def digest(*parts: Any) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(
            part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        )
    return "digest " + hashed.hexdigest()[:16]


def model_identity(model: Any) -> tuple[dict[str, Any], bool]:
    """Digests a model fresh from `build`, and tells whether it holds user's code, which no config describes."""
    config, compiled = _described(model.get_config), _described(model.get_compile_config)
    optimizers = optimizers_of(model)
    tables = [table_of(layer) for layer in table_layers(model) if not is_unadapted(layer)]
    identity = {
        "the model": digest(config, type(model).__name__),
        VOCABULARIES: digest(
            [each | {"tokens": list(each["tokens"])} if "tokens" in each else each for each in tables]
        ),
        FROZEN: digest(*(values.tobytes() for values in read(replicated(model.non_trainable_weights)))),
        OPTIMIZER: ", ".join(type(each).__name__ for each in optimizers.values()),
        **{
            f"{name}'s {key}": value
            for name, optimizer in optimizers.items()
            for key, value in (_described(optimizer.get_config) or {}).items()
            if key != "name"
        },
        **{
            f"compile's {key}": digest((compiled or {}).get(key))
            for key in ("loss", "loss_weights", "metrics", "weighted_metrics")
        },
    }
    is_described = config is not None and compiled is not None and not _names_other_code([config, compiled])
    return identity, not (is_described and all(map(_is_stock, all_layers(model))))


def traced_own_code(replica: Replica, transform: Any) -> Any:
    """Traces what the user's code computes, without what tensorkiln adds to mark padding."""
    recipe = replica.recipe.without_markers(keeps_ragged=True)
    try:
        return traced_code(
            WiredModel(replica.model, recipe, assembler(recipe, transform)), replica.batch_size
        )
    finally:
        ready_for(replica.model, replica.recipe)


def traced_code(wired: WiredModel, rows: int | None, trains: bool = True) -> Any:
    """Traces the model's step and its forward pass, as one worker alone would run them on `rows` rows."""

    def both(arrays: dict[str, Any]) -> Any:
        logs = wired.model.train_step(wired.data(arrays)) if trains else None
        # A branch that only scoring takes is part of the export.
        return logs, wired.forward(arrays) if wired.is_callable else None

    return trace(both, batch_specs(wired.recipe.specs, rows))


def computation_digest(traced: Any) -> str:
    """Digests a traced function's operations, which change with whatever the user's code reads or does."""
    graph = traced.graph.as_graph_def()
    functions = [_nodes(each.node_def, each.signature.input_arg) for each in graph.library.function]
    # Only small tensors become constants of the graph.
    captured = [
        tf.io.serialize_tensor(tensor).numpy()
        for tensor in traced.captured_inputs
        if tensor.dtype not in (tf.resource, tf.variant)
    ]
    return digest(_nodes(graph.node), sorted(functions), *captured)


def inputs_digest(traced: Any, model: Any) -> str | None:
    """Digests the tables and outside variables that a trace reads. Returns None if it may read anything else."""
    for op in {node.op for node in all_nodes(traced)} - READS - DRAWS:
        if _READS_UNDECLARED.fullmatch(op) or (is_stateful(op) and not _SELF_CONTAINED.fullmatch(op)):
            return None
    slots = [variable for each in optimizers_of(model).values() for variable in each.variables]
    own = {id(variable.value) for variable in (*model.variables, *slots)}
    variables = {id(variable.handle): variable for variable in traced.variables}
    parts = []
    for handle, inner in traced.graph.captures:
        if id(handle) in variables:
            if id(variables[id(handle)]) not in own:
                parts.append(tf.io.serialize_tensor(variables[id(handle)]).numpy())
        elif handle.dtype in (tf.resource, tf.variant):
            users = inner.consumers()
            finds = [each for each in users if each.type == "LookupTableFindV2"]
            if finds:
                parts.append(_table_digest(handle, finds[0].get_attr("Tin"), finds[0].get_attr("Tout")))
            elif not all("Summary" in each.type for each in users):
                return None
    return digest(*parts)


def _table_digest(handle: Any, key_type: Any, value_type: Any) -> int:
    """Digests a lookup table's entries, whatever their order."""
    pair = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_type, Tvalues=value_type)
    hashes = tf.fingerprint(tf.concat([tf.fingerprint(part) for part in pair], axis=1))
    return int(hashes.numpy().view("<u8").sum())


def _nodes(nodes: Iterable[Any], arguments: Iterable[Any] = ()) -> str:
    """Names differ from trace to trace, so nodes are known by their position."""
    numbers = {argument.name: number for number, argument in enumerate(arguments)}
    parts = []
    for node in nodes:
        numbers[node.name] = len(numbers)
        sources = [name.partition(":") for name in node.input if not name.startswith("^")]
        inputs = [(numbers.get(source), output) for source, _, output in sources]
        parts.append(f"{node.op}{inputs}".encode())
        for key, value in sorted(node.attr.items()):
            names_function = value.HasField("func") or len(value.list.func)
            if not (key.startswith("_") or key in _VOLATILE_ATTRIBUTES or names_function):
                parts.append(value.SerializeToString(deterministic=True))
    return digest(*parts)


def _described(get_config: Callable[[], Any]) -> Any:
    """A config without what differs from process to process, or None if Keras cannot give one."""

    def steady(value: Any) -> Any:
        if isinstance(value, dict):
            if value.get("class_name") == "__lambda__":
                return {"module": "lambda"}
            return {str(key): steady(item) for key, item in value.items() if key != "shared_object_id"}
        return [steady(item) for item in value] if isinstance(value, list | tuple) else value

    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(steady(keras.saving.serialize_keras_object(get_config()))))
    except Exception:  # whatever a user's get_config raises: the traced computation then stands in for it
        return None


def _is_stock(layer: Any) -> bool:
    return is_from_keras(layer) or type(layer) is ShardedEmbedding


def _names_other_code(value: Any) -> bool:
    if isinstance(value, dict):
        is_foreign = "module" in value and not str(value["module"]).startswith(("keras", "tensorkiln.layers"))
        return is_foreign or _names_other_code(list(value.values()))
    return isinstance(value, list) and any(map(_names_other_code, value))
