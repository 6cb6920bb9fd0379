"""Starts and stops the Spark session of a command."""

import contextlib
import os
import re
import socket
import sys
from collections.abc import Iterator
from typing import Any

from tensorkiln.errors import ClusterError, TensorkilnError
from tensorkiln.spark.jobs import summary_of
from tensorkiln.spark.session import session_from

_CONNECT_PORT = 15002
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")


@contextlib.contextmanager
def command_session(master: str | None) -> Iterator[Any]:
    """Opens the session for a command's --spark, if any. One that is started here is stopped at the end."""
    if master is None:
        yield None
        return
    was_running = "pyspark.sql" in sys.modules and sys.modules["pyspark.sql"].SparkSession.getActiveSession()
    _require_listening(master)
    try:
        # Spark's bar would stand in front of the nodes' lines for as long as they run.
        spark = session_from(master, {"spark.ui.showConsoleProgress": "false"})
    except TensorkilnError:
        raise
    except Exception as error:
        raise ClusterError(
            f"Spark could not start a session on {without_options(master)!r}. Check that URL, that the master "
            f"is up, and Java's messages above. {summary_of(error)}"
        ) from error
    try:
        yield spark
    finally:
        if not was_running:
            with contextlib.suppress(Exception):  # a JVM that is gone must not hide why the job ended
                spark.stop()


def without_options(master: str) -> str:
    """Removes a Connect URL's options, which may hold a token."""
    return master.partition(";")[0]


def _require_listening(master: str) -> None:
    """Raises at once if the master does not answer. Spark would try for a minute, and a Connect client for ten."""
    url = re.match(r"(spark|sc)://([^/;]+)", master)
    if not url or (url[1] == "sc" and any(map(os.environ.get, _PROXIES))):
        return
    for server in url[2].split(","):
        parts = re.fullmatch(r"\[?(.+?)\]?(?::(\d{1,5}))?", server)
        if not parts or not (parts[2] or url[1] == "sc"):
            return  # Spark says what is wrong with it
        try:
            socket.create_connection((parts[1], int(parts[2] or _CONNECT_PORT)), timeout=10).close()
            return
        except (OSError, OverflowError, UnicodeError) as error:
            fault = error
    raise ClusterError(f"Nothing answers at {url[0]} ({fault}). Check the URL, the server and the firewall.")
