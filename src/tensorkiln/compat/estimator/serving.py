"""Turns a prediction graph into rows, or into a SavedModel's files."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.export import saved_model_files
from tensorkiln.compat._graph.mirror import local_checkpoint
from tensorkiln.compat._graph.run import restore
from tensorkiln.compat._graph.stored_graphs import RedactingSaver
from tensorkiln.compat.estimator.spec import DEFAULT_SIGNATURE, EstimatorSpec
from tensorkiln.data.columns.nesting import nearest
from tensorkiln.errors import ArgumentError, ModelError


def chosen(predictions: Any, keys: Sequence[str] | str | None) -> Any:
    if keys is None:
        return predictions
    keys = [keys] if isinstance(keys, str) else keys
    known = predictions if isinstance(predictions, Mapping) else {}
    for key in keys:
        if key not in known:
            raise ArgumentError(
                f"`predict_keys` names {key!r}, which is no prediction. {nearest(key, known)}"
            )
    return {key: known[key] for key in keys}


def rows_of(batch: Any) -> Iterator[Any]:
    columns = batch if isinstance(batch, Mapping) else {"": batch}
    counts = {name: getattr(values, "shape", ())[:1] for name, values in columns.items()}
    if len(set(counts.values())) > 1 or () in counts.values():
        raise ModelError(f"The predictions differ in their rows: {counts}. Pass yield_single_examples=False.")
    for row in zip(*columns.values(), strict=True):
        yield dict(zip(columns, row, strict=True)) if columns is batch else row[0]


def export_files(
    spec: EstimatorSpec, receiver: Any, checkpoint: str, config: Any, aliases: Sequence[str], **options: Any
) -> dict[str, bytes]:
    signatures = _signatures(spec, receiver)
    signatures |= dict.fromkeys(aliases, signatures[DEFAULT_SIGNATURE])
    saver, main_op = spec.scaffold.saver or RedactingSaver(), spec.scaffold.local_init_op
    main_op = tf.train.Scaffold.default_local_init_op() if main_op is None else main_op
    with tf.Session(config=config) as session:
        restore(session, saver, local_checkpoint(checkpoint), checkpoint)
        return saved_model_files(session, signatures, saver, main_op, **options)


def _signatures(spec: EstimatorSpec, receiver: Any) -> dict[str, Any]:
    inputs = {f"{name}:": tensors for name, tensors in (receiver.receiver_tensors_alternatives or {}).items()}
    signatures, reasons = {}, []
    for prefix, tensors in {"": receiver.receiver_tensors, **inputs}.items():
        for name, output in spec.export_outputs.items():
            try:
                signatures[prefix + name] = output.as_signature_def(tensors)
            except ValueError as error:
                reasons.append(f"The signature {prefix + name!r} is left out: {error}.")
                tf.logging.info(reasons[-1])
    if not signatures:
        raise ModelError(f"The export would have no signature. {reasons[0]}")
    # A canned estimator's default takes tf.Examples, so with raw inputs its "predict" stands in.
    signatures.setdefault(DEFAULT_SIGNATURE, signatures.get("predict") or next(iter(signatures.values())))
    return signatures
