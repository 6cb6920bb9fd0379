"""A run's folder: checkpoints, exports, summaries and the lease. No TensorFlow is needed to read it."""

from tensorkiln.runs.checkpoint import (
    Checkpoint,
    CheckpointCopy,
    DamagedError,
    checkpoint_files,
    read_checkpoint,
    write_checkpoint,
)
from tensorkiln.runs.run_folder import RunFolder

__all__ = [
    "Checkpoint",
    "CheckpointCopy",
    "DamagedError",
    "RunFolder",
    "checkpoint_files",
    "read_checkpoint",
    "write_checkpoint",
]
