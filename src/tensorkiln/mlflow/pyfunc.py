"""Scores with a logged model. Logged models name this module as their loader, so it must keep its name."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.arguments import require
from tensorkiln.data.columns.nesting import leaf_type, listed, single, unnest
from tensorkiln.data.sources.tables import table_source
from tensorkiln.driver.trained import saved_model_of
from tensorkiln.errors import DataError, ModelError, StorageError
from tensorkiln.mlflow.schema import input_schema, is_one_array, output_schema
from tensorkiln.model.saved_model.manifest import RECORD, SIGNATURE, manifest_in
from tensorkiln.runs.record import RunRecord
from tensorkiln.scoring.plan import ClassColumn, plan_scoring
from tensorkiln.scoring.predict import with_predictions
from tensorkiln.storage import SavedModelCopy

_EXPORT, _OPTIONS = "saved_model", "predict.json"
_FORMAT_VERSION = 1
_ZONE = "spark.sql.session.timeZone"
_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")


class ExportPyfunc:
    """One signature of an export, in the form that `mlflow.pyfunc` calls."""

    def __init__(self, saved: SavedModelCopy, signature: str | None, class_column: ClassColumn) -> None:
        if (whole := manifest_in(saved)) is None:
            raise ModelError(
                f"log_model needs a model that tk.fit made, and the SavedModel {saved.where} was made otherwise. "
                "Log it with mlflow.tensorflow."
            )
        manifest = whole.of_signature(signature) if isinstance(signature, str | None) else None
        names = listed([SIGNATURE, *whole.signatures])
        require(manifest, "signature", signature, f"the name of one of the export's signatures, {names}")
        assert manifest
        stored = saved.read(RECORD)
        self.record = (
            RunRecord.from_bytes(stored, saved.where)
            if stored
            else RunRecord(whole.origin.get("step", 0), whole.origin)
        )
        self._saved, self._recipe = saved, manifest.recipe
        self._options: dict[str, Any] = {"signature": signature, "class_column": class_column}
        no_rows = table_source({self._recipe.in_data(name): pa.nulls(0) for name in self._recipe.given})
        self._scorer = plan_scoring(saved, no_rows, **self._options)
        self.inputs = input_schema(self._recipe, self.record.columns)
        self.outputs = output_schema(self._scorer)

    def save(self, folder: Path) -> None:
        self._saved.files.copy_into(folder / _EXPORT)
        (folder / _OPTIONS).write_text(json.dumps({"version": _FORMAT_VERSION} | self._options, default=dict))

    def predict(self, frame: Any) -> Any:
        self._require_exact_integers(frame)
        self._require_unshifted_times(frame)
        scored = with_predictions(
            self._saved, frame, features=None, outputs=None, batch_size=None, **self._options
        )
        answer = scored[self._scorer.schema.names]
        if not is_one_array(self._scorer):
            return answer
        values, (output,) = answer.iloc[:, 0].to_numpy(copy=True), self._scorer.outputs.values()
        if output.shape in ((), (1,)):
            return values
        return np.stack(list(values)) if len(values) else np.empty((0, *output.shape))

    def _require_exact_integers(self, frame: Any) -> None:
        """MLflow and Spark make floats of integers that have a null among them."""
        roots = {
            name: held.get("path", [name])[0]
            for name, held in self.record.columns.items()
            if (spec := self._recipe.features.get(name))
            and spec.rounding != "numbers"
            and "int" in held["dtype"]
        }
        # A struct's fields and a list's items lie in columns of objects.
        holders = [
            name for name in frame if name in {*roots, *roots.values()} and frame[name].dtype.kind in "fO"
        ]
        table = table_source({name: frame[name] for name in holders}).with_fields().table
        for name in sorted(roots.keys() & set(table.column_names)):
            _, values = unnest(single(table[name]), densify=False)
            if (
                pa.types.is_floating(values.type)
                and pc.any(pc.greater_equal(pc.abs(values), 2.0**53)).as_py()
            ):
                raise DataError(
                    f"Column {name!r} reached the model as floats of 2**53 or more, so its integers may have been "
                    "rounded. Give it pandas's dtype 'Int64', or on Spark fill its nulls first."
                )

    def _require_unshifted_times(self, frame: Any) -> None:
        """Spark hands a UDF the clock time of the session's zone, and does not say which columns it has shifted."""
        names = [name for name, spec in self._recipe.features.items() if spec.meaning == "timestamps"]
        task = names and "pyspark" in sys.modules and sys.modules["pyspark"].TaskContext.get()
        if not task or task.getLocalProperty(_ZONE) in _UTC:
            return
        for field in table_source(frame).with_fields().table.schema:
            kind = leaf_type(field.type)
            if field.name in names and pa.types.is_timestamp(kind) and kind.tz is None:
                raise DataError(
                    f"Spark has shifted the timestamps of column {field.name!r} to the session's time zone. Set "
                    f"{_ZONE} to UTC, pass the column's unix_micros, or score with tk.predict."
                )


def _load_pyfunc(folder: str) -> ExportPyfunc:
    options = json.loads(Path(folder, _OPTIONS).read_text())
    if (version := options.pop("version")) > _FORMAT_VERSION:
        raise StorageError(
            f"The logged model has format version {version}, which is newer. Upgrade tensorkiln."
        )
    return ExportPyfunc(saved_model_of(Path(folder, _EXPORT)), **options)
