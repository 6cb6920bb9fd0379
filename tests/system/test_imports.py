"""What an import of the package does to a fresh process."""

import subprocess
import sys

import drivers


def test_importing_any_public_name_changes_nothing(tmp_path):
    script = """
        import logging, os, signal, sys, threading

        def state():
            loggers = [logging.getLogger(name) for name in (None, "tensorkiln")]
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return [(each.level, each.handlers[:]) for each in loggers], handlers, threading.enumerate()

        before = state(), dict(os.environ)
        from tensorkiln import *

        assert (state(), dict(os.environ)) == before
        assert not {"tensorflow", "pyspark"} & set(sys.modules)
    """
    drivers.finished(drivers.write(tmp_path / "job.py", script))


def test_neither_tensorflow_nor_spark_is_imported(tmp_path):
    script = (
        "import sys, tensorkiln as tk; tk.write_tfrecords({'x': [1]}, 'd'); tk.read_tfrecords('d');"
        "assert not {'tensorflow', 'pyspark'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
