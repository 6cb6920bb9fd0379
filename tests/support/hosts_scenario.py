"""Runs on the driver's host of the cluster in hosts.py, and prints a line of JSON for each finding."""

import hashlib
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path

import hosts
import numpy as np
from hosts import report
from pyspark.sql import SparkSession
from pyspark.sql import functions as f

import tensorkiln as tk

ROWS, BATCH_SIZE, EPOCHS = 4000, 40, 3
FAULT_STEPS = {"executor killed": 70, "link between workers cut": 130, "host cut off": 250}


def build():
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((2,)), layers.Dense(16, activation="relu"), layers.Dropout(0.2), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def pauses():
    """A callback with which worker 0 tells the driver of each step, and waits there once for the fault."""
    import keras

    class Pause(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            step = int(self.model.optimizer.iterations)
            if os.environ["TENSORKILN_RANK"] == "0" and step in FAULT_STEPS.values():
                with socket.create_connection((hosts.ADDRESSES["driver"], 7000), 60) as connection:
                    connection.sendall(b"%d\n" % step)
                    connection.recv(1)

    return Pause()


class Saboteur(logging.Handler):
    """Causes each fault once, and mends the link when the restart is logged. The host never comes back."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.waiting = {step: name for name, step in FAULT_STEPS.items()}
        self.restarts = []
        self.fault = self.began = self.victim = None

    def serve(self, server):
        while True:
            connection, (address, _) = server.accept()
            with connection:
                if fault := self.waiting.pop(int(connection.makefile().readline()), None):
                    self.cause(fault, address)

    def cause(self, fault, chief):
        busy = [host for host in hosts.WORKERS if hosts.processes(host, "tensorkiln-node")]
        victim, peer = sorted(busy, key=lambda host: hosts.ADDRESSES[host] == chief)
        self.fault, self.victim, self.began = fault, victim, time.monotonic()
        if fault == "executor killed":
            (executor,) = hosts.processes(victim, "CoarseGrainedExecutorBackend")
            executor.kill()
        elif fault == "host cut off":
            hosts.cut(victim, *(hosts.ADDRESSES.keys() - {victim}))
        else:
            hosts.cut(victim, peer)

    def emit(self, record):
        seconds = round(time.monotonic() - self.began, 1)
        self.restarts.append(
            {"fault": self.fault, "host": self.victim, "seconds": seconds, "reason": record.getMessage()}
        )
        print(self.restarts[-1], file=sys.stderr, flush=True)
        if self.fault != "host cut off":
            hosts.heal(self.victim)


def digest(result):
    return hashlib.sha256(b"".join(each.tobytes() for each in result.model.get_weights())).hexdigest()


def look_around(ctx):
    return socket.gethostname(), ctx.cluster_spec["worker"][ctx.rank], Path(hosts.DISK, "runs").exists()


def main():
    spark = (
        SparkSession.builder.master(hosts.MASTER)
        .config("spark.driver.host", hosts.ADDRESSES["driver"])
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.scheduler.minRegisteredResourcesRatio", "1")
        .config("spark.scheduler.maxRegisteredResourcesWaitingTime", "120s")
        .config("spark.cores.max", "2")
        .getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    rows = spark.range(ROWS).select("id", f.sin("id").alias("a"), f.cos(f.col("id") * 3).alias("b"))
    rows = rows.withColumn("y", f.col("a") - 2 * f.col("b"))

    def fit(name, partitions):
        return tk.fit(
            build,
            rows.repartition(partitions),
            features=["a", "b"],
            label="y",
            workers=2,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            checkpoint_steps=20,
            callbacks=[pauses()],
            model_dir=f"{hosts.DISK}/runs/{name}",
        )

    saboteur = Saboteur()
    logging.getLogger("tensorkiln").addHandler(saboteur)
    server = socket.create_server((hosts.ADDRESSES["driver"], 7000))
    threading.Thread(target=saboteur.serve, args=(server,), daemon=True).start()
    result = fit("disturbed", 3)
    report("disturbed", weights=digest(result), history=result.history, restarts=list(saboteur.restarts))
    calm = fit("calm", 5)
    report("calm", weights=digest(calm), history=calm.history, restarts=saboteur.restarts[3:])

    scored = tk.predict(result.export_dir, rows).toPandas()
    expected = result.model(scored[["a", "b"]].to_numpy("float32")).numpy()[:, 0]
    report("predict", ids=scored["id"].nunique(), error=float(np.abs(scored["prediction"] - expected).max()))
    report("hosts", seen=tk.run(look_around, workers=2, spark=spark))

    began = time.monotonic()
    try:
        tk.run(look_around, workers=3, data=rows)
    except tk.TensorkilnError as error:
        report("too few slots", message=str(error), seconds=round(time.monotonic() - began, 1))
    report("afterwards", rows=rows.count(), leftovers=hosts.leftovers())


if __name__ == "__main__":
    main()
