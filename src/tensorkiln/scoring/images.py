"""Scores encoded images, and names or leaves out those that are corrupt."""

import pyarrow as pa

from tensorkiln.scoring.scorer import Scorer


def score_images(
    scorer: Scorer, rows: pa.RecordBatch, skipped: list[str] | None
) -> tuple[pa.RecordBatch, list[pa.Array]]:
    """The rows that were scored, and their added columns. The export decodes, so only a failure decodes twice."""
    try:
        return rows, scorer.score(rows)
    except Exception:
        if not scorer.pictures:
            raise
        from tensorkiln.model.images.decoding import decoded_rows

        count = rows.num_rows
        for name, picture in scorer.pictures.items():
            images = decoded_rows(rows, name, picture, skipped, scorer.as_shown)
            rows = rows.filter([image is not None for image in images])
        if rows.num_rows == count:
            raise
    return rows, scorer.score(rows)
