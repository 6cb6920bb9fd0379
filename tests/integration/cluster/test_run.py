"""`tk.run` on local processes."""

import enum
import json
import os
import shutil
import socket
import threading

import drivers
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.cluster.net.codec import encode
from tensorkiln.driver.doctor.probes import Devices


def test_every_node_knows_its_place(tmp_path):
    def describe(ctx):
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        host, port = ctx.cluster_spec[ctx.role][ctx.rank].split(":")
        if ctx.role == "ps":
            with socket.create_server((host, int(port))) as server:
                (tmp_path / "listening").touch()
                while True:
                    server.accept()[0].sendall(f"{ctx!r} {ctx.is_chief} {task['type']}\n".encode())
        drivers.wait_until((tmp_path / "listening").exists)
        with socket.create_connection(ctx.cluster_spec["ps"][0].split(":")) as connection:
            return ctx.rank, ctx.size, ctx.is_chief, task, ctx.cluster_spec, connection.makefile().readline()

    first, second = tk.run(describe, workers=2, ps=1)
    assert first[:4] == (0, 2, True, {"type": "worker", "index": 0})
    assert second[:4] == (1, 2, False, {"type": "worker", "index": 1})
    assert first[4] == second[4] and len({*first[4]["worker"], *first[4]["ps"]}) == 3
    assert first[5] == "Context(role='ps', rank=0, size=2) False ps\n"


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_all_reduce_sums_any_structure(workers):
    def add(ctx):
        large = np.full(100_001, ctx.rank + 1, np.float32)
        mixed = 0.5 if ctx.rank else 0
        return ctx.all_reduce(
            {"n": 1, "pair": (mixed, [np.uint8(200), True]), "large": large, "no": large[:0]}
        )

    for total in tk.run(add, workers=workers):
        assert total["n"] == workers and total["no"].shape == (0,)
        assert total["pair"] == (0.5 * (workers - 1), [200 * workers, workers])
        expected = np.full(100_001, sum(range(workers + 1)), np.float32)
        np.testing.assert_array_equal(total["large"], expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda ctx: ctx.all_reduce(np.zeros(ctx.rank + 1)), "same shapes"),
        (lambda ctx: ctx.rank and ctx.all_reduce(1), "worker 0 had already returned"),
        (lambda ctx: ctx.all_reduce("one"), "sums numbers"),
        (lambda ctx: ctx.batches(1), "no rows"),
        (lambda ctx: threading.Lock(), "cannot be pickled"),
    ],
)
def test_misuse_is_named(fn, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.run(fn, workers=2)


@pytest.mark.parametrize("rows", [1, 101])
def test_batches_give_every_row_once_an_epoch(rows):
    def read(ctx):
        ids = [id for batch in ctx.batches(8, epochs=2, shuffle=True) for id in batch["id"].tolist()]
        return ids[: len(ids) // 2], ids[len(ids) // 2 :]

    first, second = zip(*tk.run(read, workers=2, data={"id": np.arange(rows)}), strict=True)
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == list(range(rows))
    assert (first != second) == (rows > 1)


@pytest.mark.slow
def test_datasets_equal_batches_and_tensorflow_is_quiet(capfd):
    def read(ctx):
        pairs = zip(ctx.dataset(4, epochs=2).as_numpy_iterator(), ctx.batches(4, epochs=2), strict=True)
        return [all(np.array_equal(ours[name], theirs[name]) for name in theirs) for ours, theirs in pairs]

    data = {"x": np.arange(36.0).reshape(9, 2, 2), "word": [letter.encode() for letter in "abcdefghé"]}
    assert tk.run(read, workers=2, data=data) == [[True] * 4, [True] * 2]
    assert capfd.readouterr() == ("", "")


def test_prints_are_prefixed_and_keep_their_stream(capfd):
    def talk(ctx):
        print("héllo", ctx.rank)
        os.write(2, b"unfinished \xff")

    tk.run(talk, workers=2)
    out, err = capfd.readouterr()
    assert sorted(out.splitlines()) == ["[worker 0] héllo 0", "[worker 1] héllo 1"]
    assert sorted(err.splitlines()) == [f"[worker {rank}] unfinished \ufffd" for rank in (0, 1)]


def test_workers_divide_the_cores_and_the_gpus(monkeypatch):
    def look(ctx):
        return (
            os.sched_getaffinity(0),
            os.environ["TF_NUM_INTRAOP_THREADS"],
            os.environ["CUDA_VISIBLE_DEVICES"],
        )

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    cores, threads, gpus = zip(*tk.run(look, workers=2, gpus=True), strict=True)
    assert gpus == ("5", "7")
    assert sum(map(int, threads)) <= max(2, len(os.sched_getaffinity(0)))
    assert cores[0].isdisjoint(cores[1]) or cores[0] == os.sched_getaffinity(0)
    assert tk.run(look)[0][2] == "-1"


def test_an_unpicklable_function_names_what_it_holds():
    lock = threading.Lock()
    with pytest.raises(tk.TensorkilnError, match=r"`fn` cannot be pickled.*'lock'"):
        tk.run(lambda ctx: lock.locked())


def test_a_run_leaks_no_thread_or_descriptor():
    def counts():
        return threading.active_count(), len(os.listdir("/dev/fd"))

    threads, descriptors = counts()
    assert tk.run(lambda ctx: ctx.rank, workers=2, data={"x": [1, 2]}) == [0, 1]
    drivers.wait_until(lambda: counts()[0] <= threads and counts()[1] <= descriptors)


def test_without_java_local_workers_run_and_spark_says_what_is_missing(tmp_path):
    script = """
        import sys
        import tensorkiln as tk

        print({"tensorflow", "pyspark", "numpy"} & set(sys.modules))
        print(tk.run(lambda ctx: ctx.rank, workers=2), {"tensorflow", "pyspark"} & set(sys.modules))
        try:
            tk.run(print, spark="local[2]")
        except tk.TensorkilnError as error:
            print(error)
    """
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "rm").symlink_to(shutil.which("rm"))
    out, _ = drivers.finished(
        drivers.write(tmp_path / "job.py", script), PATH=tmp_path / "bin", JAVA_HOME=None
    )
    assert out.startswith("set()\n[0, 1] set()\nSpark needs Java 17")


def test_all_reduce_matches_keys_of_any_kind_in_any_order():
    class Part(enum.Enum):
        A, B = "a", "b"

    def total(ctx):
        keys = [Part.A, Part.B, 2, 10] if ctx.rank else [np.int64(10), np.int64(2), Part.B, Part.A]
        values = {Part.A: 1, Part.B: 2, 2: 3, 10: 4}
        summed = ctx.all_reduce({key: values[key] for key in keys})
        return [summed[key] for key in values]

    assert tk.run(total, workers=2) == [[2, 4, 6, 8]] * 2


def test_a_supervisor_reads_messages_of_modules_that_it_has_not_imported(tmp_path):
    script = """
        import socket, sys
        from tensorkiln.cluster.net.wire import Channel, FrameKind, send_frame

        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
            assert "tensorkiln.driver.doctor.probes" not in sys.modules
            send_frame(near, FrameKind.MESSAGE, open("message", "rb").read())
            print(Channel(server.accept()[0]).receive())
    """
    (tmp_path / "message").write_bytes(encode(Devices(None, 1, 2)))
    assert drivers.finished(drivers.write(tmp_path / "job.py", script))[0] == f"{Devices(None, 1, 2)}\n"
