"""On the cluster of hosts.py: dynamic allocation from no executor, then a firewall and a second network."""

import contextlib
import io
import logging.handlers
import os
import socket
import threading
from pathlib import Path
from unittest import mock

import drivers
import hosts
from hosts import report
from pyspark.sql import SparkSession

import tensorkiln as tk
from tensorkiln import cli

ROWS, PORTS = 1000, "21000-21003"
SABOTEUR = (hosts.ADDRESSES["driver"], 7000)
SETTINGS = {
    "spark.driver.host": hosts.ADDRESSES["driver"],
    "spark.driver.port": 7100,
    "spark.blockManager.port": 7120,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.executor.cores": 1,
    "spark.executor.extraJavaOptions": hosts.QUICK_START,
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.initialExecutors": 0,
    "spark.dynamicAllocation.maxExecutors": 4,
}
SCRIPT = """
    import json, os, socket, time
    import beside

    config = json.loads(os.environ["TF_CONFIG"])
    host, port = config["cluster"]["worker"][0].split(":")
    if config["task"]["index"] == 0:
        print(socket.create_server((host, int(port))).accept()[0].makefile().read(), host, port)
    else:
        while (connection := socket.socket()).connect_ex((host, int(port))):
            time.sleep(0.1)
        connection.sendall(beside.WORD)
"""


def hosts_with(word):
    return [host for host in hosts.WORKERS if hosts.processes(host, word)]


def kill_an_executor(server):
    """In the first attempt, when both workers are in the user's function. Later ones are let through."""
    first, (chief, _) = server.accept()
    (victim,) = (host for host in hosts_with("tensorkiln-node") if hosts.ADDRESSES[host] != chief)
    (executor,) = hosts.processes(victim, "CoarseGrainedExecutorBackend")
    executor.kill()
    report("victim", host=victim)
    with first:
        server.accept()[0].close()


def count(ctx):
    ids = [int(each) for batch in ctx.batches(64) for each in batch["id"]]
    return ctx.all_reduce([len(ids), sum(ids)]), ctx.cluster_spec["worker"][ctx.rank]


def count_after_a_fault(ctx):
    if ctx.is_chief:
        with socket.create_connection(SABOTEUR) as connection:
            connection.recv(1)
    return count(ctx)


def refusal(**options):
    try:
        tk.run(count, **options)
    except tk.TensorkilnError as error:
        return str(error)


def command(name, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = cli.main([name, "--spark", hosts.MASTER, "-n", "2", *arguments])
    report(name, code=code, output=output.getvalue())


def main():
    os.environ["TENSORKILN_START_TIMEOUT"] = "300"
    spark = SparkSession.builder.master(hosts.MASTER).config(map=SETTINGS).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    rows = spark.range(0, ROWS, 1, 2)
    warnings = logging.handlers.BufferingHandler(100)
    logging.getLogger("tensorkiln").addHandler(warnings)
    threading.Thread(target=kill_an_executor, args=(socket.create_server(SABOTEUR),), daemon=True).start()

    report("beyond the limit", message=refusal(workers=5, data=rows))
    before = hosts_with("CoarseGrainedExecutorBackend")
    values = tk.run(count_after_a_fault, workers=2, data=rows, max_restarts=3)
    report("loss", before=before, values=values, restarts=[each.getMessage() for each in warnings.buffer])
    with mock.patch.dict(os.environ, TENSORKILN_START_TIMEOUT="8"):
        report("timeout", message=refusal(workers=4, spark=spark))
    report("afterwards", rows=rows.count(), leftovers=hosts.leftovers())

    for host in hosts.ADDRESSES:
        hosts.firewall(host, "eth0" if host == "driver" else "eth1", PORTS)
    os.environ.update(TENSORKILN_PORTS=PORTS, TENSORKILN_DRIVER_HOST="eth0")
    command("doctor")
    os.environ["TENSORKILN_NODE_HOST"] = "ib0"
    report("no such interface", message=refusal(workers=2, data=rows))
    os.environ["TENSORKILN_NODE_HOST"] = "ib0,10.88.0.0/16"
    report("second network", values=tk.run(count, workers=2, data=rows))
    folder = Path(hosts.DISK, "job")
    drivers.write(folder / "beside.py", "from words.first import WORD")
    drivers.write(folder / "words" / "first.py", "WORD = b'shipped'")
    command("run", str(drivers.write(folder / "script.py", SCRIPT)))


if __name__ == "__main__":
    main()
