"""A run's folder: checkpoints, exports, summaries and the lease. No TensorFlow is needed to read it."""

from tensorkiln.runs.checkpoint import (
    Checkpoint,
    CheckpointCopy,
    checkpoint_files,
    read_checkpoint,
    write_checkpoint,
)
from tensorkiln.runs.run_folder import RunFolder
from tensorkiln.storage import DamagedError

__all__ = [
    "Checkpoint",
    "CheckpointCopy",
    "DamagedError",
    "RunFolder",
    "checkpoint_files",
    "read_checkpoint",
    "write_checkpoint",
]
