"""The live feed's logic, with no Spark and no process."""

import itertools
import pickle
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.compat import TFCluster, TFNode
from tensorkiln.compat._feed import inbox as inbox_module
from tensorkiln.compat._feed import node as live_node
from tensorkiln.compat._feed.cluster import _FeedService
from tensorkiln.compat._feed.dealing import blocks_of, chunks_of
from tensorkiln.compat._feed.inbox import Inbox
from tensorkiln.compat._feed.ledger import Ledger
from tensorkiln.compat._feed.messages import IsGraceOver, StopFeeding
from tensorkiln.compat._feed.node import NodeManager
from tensorkiln.compat._spark_nodes import NodeFunction
from tensorkiln.errors import ArgumentError, ClusterError


def put(inbox, rows, number=0, source="a"):
    inbox.put(source, number, pickle.dumps(rows), len(rows))


def in_background(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    return thread, results


@given(st.lists(st.integers(0, 300), max_size=8), st.integers(1, 5), st.integers(1, 70))
def test_rows_are_dealt_evenly_and_once_whatever_the_partitions_and_retries(sizes, workers, batch):
    ledger, inboxes = Ledger(workers), [Inbox() for _ in range(workers)]
    rows = [[(partition, row) for row in range(size)] for partition, size in enumerate(sizes)]
    # A task whose input broke off takes that for the end of its rows.
    for partition, attempt in [(p, own[:end]) for end in (batch, None) for p, own in enumerate(rows)]:
        for number, shares in enumerate(chunks_of(attempt, workers, ledger.sizes(partition))):
            first = ledger.reserve("input", partition, number, sum(n for _, n in shares), repr(shares))
            for offset, share in enumerate(shares):
                inboxes[(first + offset) % workers].put(partition, number, *share)
    received = []
    for inbox in inboxes:
        inbox.end()
        received.append([])
        while taken := inbox.take(batch)[0]:
            received[-1] += taken
    counts = [len(own) for own in received]
    assert sorted(row for own in received for row in own) == [row for own in rows for row in own]
    assert max(counts) - min(counts) <= 1
    assert counts == [inbox.taken for inbox in inboxes] == ledger.dealt.get("input", counts)


def test_a_retry_with_other_rows_is_refused():
    ledger = Ledger(2)
    assert [ledger.reserve("input", "partition", 0, 3, digest) for digest in (b"a", b"a", b"b")] == [
        0,
        0,
        None,
    ]


def test_a_full_inbox_holds_the_task_back_but_has_its_rows(monkeypatch):
    monkeypatch.setattr(inbox_module, "ROOM_BYTES", 1)
    inbox = Inbox()
    task, _ = in_background(lambda: put(inbox, [1, 2]))
    assert inbox.take(1) == ([1], False)
    assert task.is_alive()
    assert inbox.take(1) == ([2], False)
    task.join()


def test_results_reach_the_task_whose_rows_they_answer():
    inbox = Inbox()
    task, answers = in_background(lambda: inbox.answer(pickle.dumps([1, 2, 3]), 3, 60))
    inbox.give([-row for row in inbox.take(2)[0]])
    assert inbox.take(2) == ([3], False)  # short, since the task is waiting
    with pytest.raises(ArgumentError, match="2 results, but 1 rows"):
        inbox.give([0, 0])
    inbox.give([-3])
    task.join()
    assert answers == [[-1, -2, -3]]
    assert "gave 0 results for 1 rows" in inbox.answer(pickle.dumps([1]), 1, 0.01)


@given(st.integers(0, 2000), st.integers(1, 300))
def test_inference_cuts_no_batch_but_a_partitions_last(count, batch_size):
    blocks = [pickle.loads(pickled) for pickled, _ in blocks_of(range(count), batch_size)]
    assert list(itertools.chain(*blocks)) == list(range(count))
    assert all(len(block) % batch_size == 0 for block in blocks[:-1])
    assert batch_size > 1 or len(blocks) <= 1


def test_a_data_feed_maps_columns_and_ends():
    inbox, calls = Inbox(), []
    manager = NodeManager(
        "worker", 0, {}, None, {"input": inbox, "output": Inbox()}, lambda: calls.append("stop")
    )
    feed = TFNode.TFNodeContext(mgr=manager).get_data_feed(input_mapping={"b": "label", "a": "image"})
    put(inbox, [(1, 2), (3, 4), (5, 6)])
    assert (feed.next_batch(4 / 2), feed.should_stop()) == ({"image": [1, 3], "label": [2, 4]}, False)
    feed.terminate()
    assert (feed.next_batch(2), feed.should_stop(), calls) == ({"image": [], "label": []}, True, ["stop"])
    with pytest.raises(ArgumentError, match="no queue 'other'"):
        TFNode.DataFeed(manager, qname_in="other")


@pytest.mark.parametrize(
    ("default_fs", "path", "expected"),
    [
        ("file://", "a/b", "file:///home/me/a/b"),
        ("file://", "/a", "file:///a"),
        ("hdfs://name:8020", "a", "hdfs://name:8020/user/me/a"),
        ("hdfs://name:8020", "gs://bucket/a", "gs://bucket/a"),
        ("s3a://bucket/", "a", "s3a://bucket/a"),
        ("file:///", "/a", "file:///a"),
        ("viewfs:///", "a", "viewfs:///user/me/a"),
    ],
)
def test_absolute_paths(monkeypatch, default_fs, path, expected):
    monkeypatch.setenv("LOGNAME", "me")
    spark = mock.Mock()
    spark.sparkContext._jsc.hadoopConfiguration().get.return_value = default_fs
    ctx = NodeFunction.of(spark, print, None).context(0)
    ctx.working_dir = "/home/me"
    assert ctx.absolute_path(path) == expected


def node_at(service, servers=0):
    return SimpleNamespace(index=0, ask=service.serve, job=SimpleNamespace(servers=servers))


def test_the_state_reads_as_of_old_and_is_obeyed():
    service, inbox, calls = _FeedService(1), Inbox(), []
    manager = NodeManager("worker", 0, {}, None, {"input": inbox}, lambda: calls.append("stop"))
    assert (manager.get("state"), str(manager.get("state"))) == ("running", "'running'")
    manager.set("state", "terminating")
    assert calls == ["stop"]
    service.is_feed_over = True
    thread, _ = in_background(lambda: live_node._keep_in_touch(node_at(service), manager))
    assert (inbox.take(1), manager.get("state")) == (([], True), "terminating")
    service.grace = 0
    thread.join()
    assert manager.get("state") == "stopped"


def test_a_worker_with_parameter_servers_stays_for_the_others_but_takes_no_rows():
    service, inbox = _FeedService(2), Inbox()
    manager = NodeManager("worker", 0, {}, None, {"input": inbox}, print)
    thread, _ = in_background(lambda: live_node._leave(node_at(service, servers=1), manager))
    assert inbox.answer(pickle.dumps([1]), 1, 60) == "has stopped reading its feed"
    thread.join(0.1)
    assert thread.is_alive()
    live_node._leave(node_at(service), manager)  # with no servers, it does not wait
    service.serve(StopFeeding(1, False))
    thread.join()


def test_the_evaluator_has_its_grace_though_the_workers_return_before_shutdown():
    service = _FeedService(1)
    service.serve(StopFeeding(0, False))
    for service.grace, is_over in ((None, False), (3600, False), (0, True)):
        assert service.serve(IsGraceOver()) == is_over


def test_a_stream_that_outlasts_the_timeout_is_an_error():
    ssc, live = mock.Mock(), mock.Mock(nodes=[], has_stopped_reading=False)
    ssc.awaitTerminationOrTimeout.return_value = False
    with pytest.raises(ClusterError, match="stream still ran"):
        TFCluster.TFCluster(None, live, [], 1, []).shutdown(ssc, timeout=0.001)
    assert (ssc.stop.call_count, live.finish.call_count) == (1, 1)
