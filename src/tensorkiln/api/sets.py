"""The training and validation sets of a `fit`, checked as far as the driver can, and cut to the columns used."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tensorkiln.api.launch import check_rows
from tensorkiln.data.frames import FrameSource
from tensorkiln.data.profile import require_column
from tensorkiln.data.sources import FunctionSource, RowSource, Source, is_data, source_of
from tensorkiln.errors import ArgumentError
from tensorkiln.train.messages import DataSet
from tensorkiln.train.settings import Columns, names_in


def gather_sets(data: Any, validation: Any, columns: Columns) -> tuple[Columns, list[DataSet], list[Source]]:
    given = [("the training data", "", source_of(data))]
    if isinstance(validation, Mapping) and validation and all(map(is_data, validation.values())):
        for name, each in validation.items():
            if not isinstance(name, str) or not name:
                raise ArgumentError(
                    f"A validation set's name prefixes its metrics, so {name!r} must be a string."
                )
            given.append(
                (f"the validation set {name!r}", f"{name}_", source_of(each, f"validation[{name!r}]"))
            )
    elif validation is not None:
        given.append(("the validation data", "val_", source_of(validation, "validation")))

    training = given[0][2]
    if (
        isinstance(training, FrameSource)
        and training.pairs
        and columns.label is None
        and columns.features is None
    ):
        columns = dataclasses.replace(columns, label="_2")
    if not isinstance(training, FunctionSource):
        for name in (*columns.fill, *columns.pad):
            require_column(name, training.columns, training.unusable)
    sets = [
        DataSet(name, prefix, s.function if isinstance(s, FunctionSource) else None)
        for name, prefix, s in given
    ]
    sources = [s if isinstance(s, FunctionSource) else _narrowed(s, name, columns) for name, _, s in given]
    return columns, sets, sources


def _narrowed(source: RowSource, name: str, columns: Columns) -> RowSource:
    """Only the model knows which columns it takes by name, so all travel unless `features` is a full list."""
    features = names_in(columns.features)
    needed = list(dict.fromkeys([*([] if columns.transform else features), *columns.targets]))
    check_rows(source, name, needed, columns.fill)
    if features and not isinstance(columns.features, Mapping) and set(features) <= set(source.columns):
        return source.select(list(dict.fromkeys([*features, *columns.targets])))
    return source
