"""A run's folder: checkpoints, exports, summaries and the lease. No TensorFlow is needed to read it."""

from tensorkiln.runs.checkpoint import Checkpoint, DamagedError, read_checkpoint, write_checkpoint
from tensorkiln.runs.run_folder import RunFolder

__all__ = ["Checkpoint", "DamagedError", "RunFolder", "read_checkpoint", "write_checkpoint"]
