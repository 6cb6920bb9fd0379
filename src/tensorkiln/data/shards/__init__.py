"""Keeps a worker's rows on its disk, orders them for an epoch, and cuts them into batches."""
