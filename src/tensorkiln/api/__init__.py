"""Wires the other packages into `fit`, `evaluate`, `predict` and `run`."""
