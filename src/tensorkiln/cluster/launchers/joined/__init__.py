"""A cluster that a platform started, in which every node runs the same script."""
