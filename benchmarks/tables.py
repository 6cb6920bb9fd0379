"""The steady step of a click model: eight tables of 32 floats a row, a 256-64-1 head, Adagrad, 1,024 rows a step.

Each example has one id for each table, drawn uniformly or by Zipf's law with exponent 1.05. An epoch is 300 steps.
The first is dropped; the figure is the mean step over the next three seconds (at least two epochs), the work between
epochs included. Ours runs through `tk.fit`, with shuffling and AUC.

The baseline is TorchRec's `DistributedModelParallel` on Gloo, with its planner's choice of sharding and Adagrad fused
into the backward pass. It has our workers' pinning and thread counts, batches that are made beforehand, and no metric.
"""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import clock, network, pair

TABLES, WIDTH, BATCH, STEPS, SECONDS = 8, 32, 1024, 300, 3


def data(rows: int, ids: str, count: int = BATCH * STEPS) -> dict[str, np.ndarray]:
    """`rows` are those of all tables together."""
    random, size = np.random.default_rng(0), rows // TABLES
    shares = np.cumsum(np.arange(1.0, size + 1) ** -(1.05 if ids == "zipf" else 0))

    def column() -> np.ndarray:
        return np.searchsorted(shares, random.random(count) * shares[-1])

    return {f"id{n}": column() for n in range(TABLES)} | {"label": np.float32(random.random(count) < 0.3)}


def build(kind: str, rows: int) -> Any:
    import keras

    import tensorkiln as tk

    table = keras.layers.Embedding if kind == "plain" else tk.layers.ShardedEmbedding
    ids = {f"id{n}": keras.Input((), dtype="int64", name=f"id{n}") for n in range(TABLES)}
    hidden = keras.layers.Concatenate()([table(rows // TABLES, WIDTH)(each) for each in ids.values()])
    for units, activation in ((64, "relu"), (1, "sigmoid")):
        hidden = keras.layers.Dense(units, activation)(hidden)
    model = keras.Model(ids, hidden)
    model.compile(keras.optimizers.Adagrad(0.01), "binary_crossentropy", metrics=["auc"])
    return model


def ours(folder: Path, kind: str, millions: str, ids: str) -> dict[str, float]:
    rows = int(float(millions) * 1e6)
    clock.timed_fit(partial(build, kind, rows), data(rows, ids), BATCH, folder, SECONDS)
    return {"step_ms": 1000 * clock.seconds_per_epoch(folder) / STEPS}


def torchrec(folder: Path, millions: str, ids: str) -> dict[str, float]:
    network.require_loopback_only()
    pair.run(partial(_torchrec_worker, int(float(millions) * 1e6), ids), folder, tuned=True)
    return {"step_ms": 1000 * clock.seconds_per_epoch(folder) / STEPS}


def _torchrec_worker(rows: int, ids: str, folder: Path, rank: int) -> None:
    import torch
    import torchrec as rec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(clock.WORKERS))
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=clock.WORKERS
    )
    names, own = [f"id{n}" for n in range(TABLES)], BATCH // clock.WORKERS
    configs = [
        rec.EmbeddingBagConfig(rows // TABLES, WIDTH, name=name, feature_names=[name]) for name in names
    ]

    class Clicks(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = rec.EmbeddingBagCollection(configs, device=torch.device("meta"))
            linear, relu = torch.nn.Linear, torch.nn.ReLU
            self.head = torch.nn.Sequential(linear(TABLES * WIDTH, 64), relu(), linear(64, 1))

        def forward(self, given: Any) -> Any:
            return self.head(self.tables(given).values())[:, 0]

    clicks = Clicks()
    _apply_optimizer_in_backward(torch.optim.Adagrad, clicks.tables.parameters(), {"lr": 0.01})
    model = rec.distributed.DistributedModelParallel(clicks, device=torch.device("cpu"))
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    optimizer, columns, batches = torch.optim.Adagrad(dense, lr=0.01), data(rows, ids), []
    for first in range(rank * own, BATCH * STEPS, BATCH):
        values = torch.from_numpy(np.concatenate([columns[name][first : first + own] for name in names]))
        given = rec.KeyedJaggedTensor.from_lengths_sync(
            names, values, torch.ones(len(values), dtype=torch.int32)
        )
        batches.append((given, torch.from_numpy(columns["label"][first : first + own])))
    for _ in range(3):
        for given, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(given), labels).backward()
            optimizer.step()
        if rank == 0:
            with (folder / "epochs").open("a") as log:
                print(time.monotonic(), file=log)
    clock.meet(folder, "done", rank)
