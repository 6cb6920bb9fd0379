"""A worker's rows on its disk, their order in an epoch, and their batches."""
