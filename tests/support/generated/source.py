"""Turns a generated program into its model. The workers import this."""

import linecache
import zlib

import keras
import tensorflow as tf


def build(source, all_gather=lambda tensor: tensor):
    name = f"<generated {zlib.crc32(source.encode()):08x}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # for tracebacks
    names = {"__name__": __name__, "keras": keras, "layers": keras.layers, "tf": tf, "all_gather": all_gather}
    exec(compile(source, name, "exec"), names)
    return names["build"]()
