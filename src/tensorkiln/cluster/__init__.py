"""Starts, watches and restarts a gang of processes that run an opaque function."""
