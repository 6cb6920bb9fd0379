"""Spark sessions that leave the test process as they found it, so that both kinds can follow each other."""

import contextlib
import os
import socket
import sys
from unittest import mock

import drivers
import pyspark
from paths import ROOT
from pyspark.sql import SparkSession

IS_SPARK_3 = pyspark.__version__.startswith("3.")
SCALA = "2.12" if IS_SPARK_3 else "2.13"
# PySpark 3.5's package has no Connect server, so its client talks to the one in `.venv`.
_SERVERS_PYTHON = ROOT / ".venv/bin/python" if IS_SPARK_3 else sys.executable
SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "3",
    "spark.sql.session.timeZone": "Asia/Tokyo",
}


@contextlib.contextmanager
def classic(master, settings=None):
    spark = SparkSession.builder.master(master).config(map=SETTINGS | (settings or {})).getOrCreate()
    try:
        yield spark
    finally:
        spark.stop()


@contextlib.contextmanager
def connect(master, folder):
    """A client of a server in another process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = SETTINGS | {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    serve = f"builder.master({master!r}).config(map={settings}).getOrCreate(); print('ready', flush=True); input()"
    script = drivers.write(folder / "server.py", drivers.SESSION, serve)
    serving = drivers.started(script, [_SERVERS_PYTHON], PYSPARK_PYTHON=_SERVERS_PYTHON)
    with serving as server, mock.patch.dict(os.environ):
        assert server.stdout.readline() == "ready\n"
        spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
        try:
            yield spark
        finally:
            spark.stop()
