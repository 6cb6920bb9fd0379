"""Spark sessions that leave the test process as they found it, so that both kinds can follow each other."""

import contextlib
import os
import socket
from unittest import mock

import drivers
from pyspark.sql import SparkSession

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
    with drivers.started(script) as server, mock.patch.dict(os.environ):
        assert server.stdout.readline() == "ready\n"
        spark = SparkSession.builder.remote(f"sc://127.0.0.1:{port}").getOrCreate()
        try:
            yield spark
        finally:
            spark.stop()
