import itertools
import logging
import os
import time
import urllib.request

import drivers
import pytest
import sessions
import tfos_nodes as nodes
from pyspark import TaskContext

from tensorkiln.compat import TFCluster, TFParallel
from tensorkiln.errors import ArgumentError, ClusterError, WorkerError

SPARK = TFCluster.InputMode.SPARK


@pytest.fixture(scope="module")
def sc():
    with sessions.classic("local[4, 2]") as spark:
        yield spark.sparkContext


@pytest.fixture
def start(sc, tmp_path):
    def start(function, executors=2, ps=0, options=None, **args):
        options = {"input_mode": SPARK} | (options or {})
        return TFCluster.run(sc, function, {"out": str(tmp_path), **args}, executors, ps, **options)

    return start


def test_every_row_arrives_once_and_evenly_though_a_task_is_retried(sc, start, tmp_path):
    def fails_once(rows):
        for number, row in enumerate(rows):
            if number == 500 and not TaskContext.get().attemptNumber():
                raise OSError("a passing fault")
            yield row

    cluster = start(nodes.collect, 4, 1)
    cluster.train(sc.parallelize(range(1000), 1).mapPartitions(fails_once).cache(), 1)
    cluster.train(sc.parallelize(range(1000, 1005), 7), num_epochs=2)
    with pytest.raises(ArgumentError, match="num_epochs"):
        cluster.train(sc.parallelize([1]), 0)
    cluster.shutdown()
    shares = nodes.reports(tmp_path)
    assert sorted(map(len, shares)) == [336, 337, 337]
    assert sorted(itertools.chain(*shares)) == sorted([*range(1005), *range(1000, 1005)])


@pytest.mark.slow
def test_inference_is_lazy_and_keeps_the_order(sc, start):
    cluster = start(nodes.square)
    results = cluster.inference(sc.parallelize(range(3000), 5).filter(lambda row: not 600 <= row < 1200))
    assert results.collect() == [row * row for row in range(3000) if not 600 <= row < 1200]
    assert results.take(2) == [0, 1]
    cluster.shutdown()
    with pytest.raises(Exception, match="before shutdown"):
        results.collect()


@pytest.mark.slow
def test_inference_serves_a_program_that_makes_its_own_batches(sc, start):
    def in_fifties(args, ctx):
        feed = ctx.get_data_feed(False)
        while batch := [row for _ in range(50) for row in feed.next_batch(1)]:
            feed.batch_results(batch)

    cluster = start(in_fifties)
    assert cluster.inference(sc.range(450, numSlices=3)).collect() == list(range(450))
    cluster.shutdown()


@pytest.mark.slow
def test_terminate_stops_an_endless_feed(sc, start, tmp_path):
    cluster = start(nodes.collect, stop_at=100)
    cluster.train(sc.parallelize([0, 1], 2).flatMap(lambda _: itertools.count()), 1)
    cluster.train(sc.parallelize([-1] * 9), 1)
    cluster.shutdown()
    first, second = nodes.reports(tmp_path)
    assert len(first) == 105
    assert min(first + second) == 0
    drivers.wait_until(lambda: not sc.statusTracker().getActiveJobsIds())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "kind", "message"),
    [
        ("during", WorkerError, "tfos_nodes.py.*in collect(.|\n)*KeyError: 'in the middle'"),
        pytest.param("after", WorkerError, "KeyError: 'at the export'", marks=pytest.mark.slow),
        pytest.param("kill", ClusterError, "killed by SIGKILL", marks=pytest.mark.slow),
    ],
)
def test_a_nodes_failure_is_raised_on_the_driver(sc, start, fail, kind, message):
    cluster = start(nodes.collect, fail=fail)
    with pytest.raises(kind, match=message):
        cluster.train(sc.parallelize(range(500), 2), 1)
        cluster.shutdown()
    with pytest.raises(kind, match=message):
        cluster.shutdown()
    assert sc.parallelize([1, 2]).sum() == 3


def test_too_few_executors_and_bad_arguments(start):
    with pytest.raises(ClusterError, match=r"needs 5 executors.* has 4"):
        start(nodes.collect, 5)
    with pytest.raises(ArgumentError, match="leave no worker"):
        start(nodes.collect, 1, 1)


@pytest.mark.slow
def test_roles_addresses_and_numbers(start, tmp_path):
    options = {"master_node": "chief", "eval_node": True, "release_port": False, "driver_ps_nodes": True}
    cluster = start(nodes.describe, 5, 1, options | {"input_mode": TFCluster.InputMode.TENSORFLOW}, nodes=5)
    with pytest.raises(ArgumentError, match=r"InputMode\.SPARK"):
        cluster.train(None)
    cluster.shutdown()
    roles = [("ps", 0), ("chief", 0), ("evaluator", 0), ("worker", 0), ("worker", 1)]
    for number, (role, seen, info) in enumerate(
        zip(roles, nodes.reports(tmp_path), cluster.cluster_info, strict=True)
    ):
        assert role == (seen["job_name"], seen["task_index"]) == (info["job_name"], info["task_index"])
        assert number == seen["worker_num"] == info["executor_id"]
        assert (
            seen["cluster_spec"][role[0]][role[1]]
            == f"127.0.0.1:{seen['held']}"
            == f"{info['host']}:{info['port']}"
        )
        assert seen["config"]["cluster"] == seen["cluster_spec"]
        assert seen["config"]["task"] == {"type": role[0], "index": role[1]}
        assert (seen["num_workers"], seen["defaultFS"], seen["working_dir"]) == (3, "file://", os.getcwd())


@pytest.mark.slow
def test_nothing_waits_for_ever(sc, start):
    cluster = start(nodes.wait_for_a_file, 1)
    with pytest.raises(ClusterError, match="Worker 0 has read none of its rows for 1 s"):
        cluster.train(sc.parallelize([1]), 1, feed_timeout=1)
    with pytest.raises(ClusterError, match="worker 0 had not returned after 1 s"):
        start(nodes.wait_for_a_file, 1).shutdown(timeout=1)


@pytest.mark.slow
def test_a_worker_that_returns_stops_the_feed(sc, start, caplog):
    cluster = start(lambda args, ctx: ctx.get_data_feed().next_batch(3))
    with caplog.at_level(logging.WARNING):
        cluster.train(sc.parallelize(range(100)), 1)
    cluster.shutdown()
    assert "rows left, because worker" in caplog.text


@pytest.mark.slow
def test_a_retry_that_gives_other_rows_is_an_error(sc, start):
    def unsteady(rows):
        yield from (time.time() for _ in range(200))
        if not TaskContext.get().attemptNumber():
            raise OSError("a passing fault")

    with pytest.raises(ClusterError, match="other rows than those that were already fed"):
        start(nodes.collect).train(sc.parallelize([0], 1).mapPartitions(unsteady), 1)


@pytest.mark.slow
def test_a_failure_in_inference_has_the_nodes_traceback(sc, start):
    cluster = start(nodes.square, invert=True)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        cluster.inference(sc.parallelize(range(5), 1)).collect()
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        cluster.shutdown()


@pytest.mark.slow
def test_a_stream_is_fed_until_a_worker_terminates(sc, start, tmp_path):
    from pyspark.streaming import StreamingContext

    cluster, ssc = start(nodes.collect, 1, batch=5, stop_at=30), StreamingContext(sc, 0.2)
    cluster.train(ssc.queueStream([sc.parallelize(range(n, n + 10), 1) for n in range(0, 90, 10)]))
    ssc.start()
    cluster.shutdown(ssc)
    assert nodes.reports(tmp_path) == [list(range(30))]


@pytest.mark.slow
def test_tensorboard_answers(start, tmp_path):
    cluster = start(nodes.wait_for_a_file, 1, 0, {"tensorboard": True, "log_dir": str(tmp_path)})

    def answers():
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return (
                str(tmp_path)
                in direct.open(f"{cluster.tensorboard_url()}/data/logdir", timeout=30).read().decode()
            )
        except OSError:
            return False

    drivers.wait_until(answers, 180)
    (tmp_path / "go").touch()
    cluster.shutdown()
    drivers.wait_until(lambda: not answers())


@pytest.mark.slow
def test_tfparallel_takes_turns_without_the_barrier(sc, tmp_path):
    def note(args, ctx):
        nodes.report(args, ctx, [ctx.worker_num, ctx.num_workers])

    TFParallel.run(sc, note, {"out": str(tmp_path)}, 5, use_barrier=False)
    assert nodes.reports(tmp_path) == [[number, 5] for number in range(5)]
