"""Tensorkiln against what users run today. Linux only; see `python -m benchmarks --help`.

`comparisons` lists the comparisons. Each other module that it names holds one benchmark and states its method.
A side of a benchmark is a function that takes an empty folder and returns its figures by name.

TensorFlow, Spark and tensorkiln are imported inside those functions: what a process imports is part of what
is measured, and the old peers run in an environment that has other versions.
"""
