"""Trains embedding tables by the rows that a step touches: sharded ones, and plain ones under SGD and Adagrad."""
