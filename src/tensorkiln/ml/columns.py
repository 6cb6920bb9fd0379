"""Spark ML's prediction columns, from a model's output. They are SQL expressions, so no row meets Python again."""

from typing import Any

from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as f

from tensorkiln.ml.output_types import LOGITS, REGRESSION

# Half precision rounds each probability by up to 0.4%.
_TOLERANCE = 0.02


def spark_columns(output: Any, output_type: str, width: int) -> dict[str, Any]:
    """By the parameter that names each. `output` is a number at width 1, and otherwise an array."""
    values = output.cast("double" if width == 1 else "array<double>")
    if output_type == REGRESSION:
        return {"predictionCol": values}
    if output_type == LOGITS:
        raw = _margins(values, width)
        probability = _softmax(f.array(f.lit(0.0), values) if width == 1 else values)
    else:
        raw = probability = _checked(f.array(1 - values, values) if width == 1 else values)
    top = f.array_max(raw)
    position = f.call_function("array_position", raw, top)  # PySpark 3.5's own function takes no column
    # Spark sorts NaN above all numbers, which would make a class of it.
    prediction = f.when(f.isnan(top), top).otherwise(position - 1)
    return {
        "rawPredictionCol": array_to_vector(raw),
        "probabilityCol": array_to_vector(probability),
        "predictionCol": prediction.cast("double"),
    }


def _margins(logits: Any, width: int) -> Any:
    """BinaryClassificationEvaluator ranks by the second number alone, so that must be the log-odds."""
    if width > 2:
        return logits
    margin = logits if width == 1 else logits[1] - logits[0]
    return f.array(-margin, margin)


def _softmax(logits: Any) -> Any:
    powers = _each_with(logits, f.array_max(logits), lambda logit, top: f.exp(logit - top))
    return _each_with(powers, _sum(powers), lambda power, total: power / total)


def _checked(probabilities: Any) -> Any:
    total = _sum(probabilities)
    is_valid = (f.abs(total - 1) <= _TOLERANCE) & (f.array_min(probabilities) >= -1e-6)
    complaint = f.concat(
        f.lit("The model's output should be probabilities, but it makes "),
        f.slice(probabilities, 1, 10).cast("string"),
        f.lit(' of a row. End the model in a softmax or one sigmoid, or set outputType="logits".'),
    )
    return f.when(is_valid | f.isnan(total), probabilities).otherwise(f.raise_error(complaint))


def _each_with(items: Any, value: Any, combine: Any) -> Any:
    """Inside a lambda, Spark would compute `value` again for every item."""
    return f.zip_with(items, f.array_repeat(value, f.size(items)), combine)


def _sum(items: Any) -> Any:
    return f.aggregate(items, f.lit(0.0), lambda total, item: total + item)
