"""How the scripts of a joined cluster meet, and what they accept from each other. Each is a thread here."""

import gzip
import json
import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from joined_nodes import tf_configs

import tensorkiln as tk
from tensorkiln.cluster.launchers.joined import rendezvous
from tensorkiln.cluster.launchers.joined import secret as joined_secret
from tensorkiln.cluster.launchers.joined.launcher import own_gpu
from tensorkiln.cluster.launchers.joined.peers import PeerGroup
from tensorkiln.cluster.launchers.joined.secret import Secret, secret_for
from tensorkiln.cluster.platforms import detect
from tensorkiln.data.sources.source import source_of
from tensorkiln.driver import team as joined
from tensorkiln.driver.agreement import argument_terms, data_terms
from tensorkiln.driver.team import JoinedTeam
from tensorkiln.errors import ClusterError, DataError


def cluster(**counts):
    return [detect(variables) for variables in tf_configs(**counts)]


def member(platform, work=lambda peers: peers.gather("names", str(peers.platform.own)), secret=None):
    peers = PeerGroup(platform, secret or secret_for(platform, None), lambda: False)
    try:
        value = work(peers)
    except Exception as error:
        peers.close(error)
        raise
    peers.close()
    return value


def everywhere(platforms, *work):
    with ThreadPoolExecutor(len(platforms)) as pool:
        return [pool.submit(member, platform, *work) for platform in platforms]


def test_the_nodes_meet_again_and_again_and_a_large_last_message_arrives():
    platforms = cluster(worker=2, ps=1)
    for order in (platforms, platforms[::-1]):
        assert [each.result() for each in everywhere(order)] == [["worker 0", "worker 1", "ps 0"]] * 3
    large = everywhere(platforms, lambda peers: peers.from_chief("model", lambda: np.arange(3_000_000)))
    assert [each.result()[-1] for each in large] == [2_999_999] * 3


def test_an_error_on_one_node_is_raised_on_all():
    def work(peers):
        if peers.platform.position == 2:
            raise DataError("No such file.")
        return peers.gather("never", None)

    errors = [each.exception() for each in everywhere(cluster(worker=3), work)]
    assert [(type(error), str(error)) for error in errors[:2]] == [
        (DataError, "No such file. [worker 2]")
    ] * 2


def test_a_peer_that_never_arrives_is_named_on_every_node(monkeypatch):
    monkeypatch.setenv("TENSORKILN_START_TIMEOUT", "2")
    headless, short = cluster(chief=1, worker=2), cluster(worker=3)
    alone, *others = (str(each.exception()) for each in everywhere([headless[1], *short[:2]]))
    assert f"but chief 0 at {headless[0].own.endpoint} did not arrive within 2 s" in alone
    assert f"Nothing answers for worker 1 at {headless[2].own.endpoint} either" in alone
    for message in others:
        assert f"but worker 2 at {short[2].own.endpoint} did not arrive within 2 s" in message


def test_strangers_are_turned_away_and_the_cluster_still_forms():
    chief, worker = cluster(worker=2)
    config = json.loads(tf_configs(worker=2)[1]["TF_CONFIG"])
    config["cluster"]["worker"][0] = chief.own.endpoint
    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(member, chief)
        with pytest.raises(ClusterError, match="was given another cluster"):
            member(detect({"TF_CONFIG": json.dumps(config)}))
        with pytest.raises(
            ClusterError, match=f"worker 0, the address {chief.own.endpoint}, but it cannot listen"
        ):
            member(chief)
        with (
            socket.create_connection(chief.own.address),
            socket.create_connection(chief.own.address) as check,
        ):
            check.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert member(worker) == leading.result() == ["worker 0", "worker 1"]


def test_only_a_node_with_the_secret_joins(caplog):
    chief, worker = cluster(worker=2)
    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(member, chief, secret=Secret(b"right"))
        with pytest.raises(ClusterError, match="another TENSORKILN_SECRET"):
            member(worker)
        assert member(worker, secret=Secret(b"right")) == leading.result()
    assert "turned away for lack of the secret" in caplog.text


def test_the_secret_of_the_ring_depends_on_the_clusters_and_is_new_each_time(monkeypatch):
    def rings(secret):
        monkeypatch.setenv("TENSORKILN_SECRET", secret)
        ended = everywhere(cluster(worker=2), lambda peers: peers.new_secret("mesh"))
        (shared,) = {each.result() for each in ended}
        return shared

    assert rings("one") != rings("one")
    monkeypatch.setattr(secrets, "token_bytes", bytes)  # all that crosses the network is now the same
    assert rings("one") == rings("one") != rings("two")


@pytest.fixture
def apart(monkeypatch):
    """Two nodes that take each other for other hosts."""
    monkeypatch.setattr(joined_secret, "is_loopback", lambda host: False)
    monkeypatch.setattr(rendezvous, "_SHARING_SECONDS", 0)
    return cluster(worker=2)


@pytest.mark.parametrize("other", ["192.0.2.1", "[2001:db8::1]", "pod-1", "0.0.0.0"])
@pytest.mark.parametrize("blank", ["", " "])
def test_beyond_loopback_a_call_with_no_secret_is_refused(monkeypatch, tmp_path, other, blank):
    config = {"cluster": {"worker": ["127.0.0.1:1", f"{other}:1"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    monkeypatch.setenv("TENSORKILN_SECRET", blank)
    monkeypatch.setattr(JoinedTeam, "assembled", None)  # so that a failure of this test dials nobody
    rows = {"x": np.ones(3), "y": np.ones(3)}
    for call in (
        lambda: tk.fit(lambda: None, rows, label="y"),
        lambda: tk.evaluate(tmp_path, rows),
        lambda: tk.run(print),
    ):
        with pytest.raises(ClusterError, match=r"no secret to prove.*TENSORKILN_SECRET.*model_dir"):
            call()
    assert not list(tmp_path.iterdir())


def test_nodes_take_their_secret_from_a_folder_that_they_share(apart, tmp_path):
    chief, worker = apart
    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(member, chief, secret=secret_for(chief, tmp_path / "run"))
        with pytest.raises(ClusterError, match=r"does not find it in .*own.*TENSORKILN_SECRET"):
            member(worker, secret=secret_for(worker, tmp_path / "own"))
        with pytest.raises(ClusterError, match="another TENSORKILN_SECRET"):
            member(worker, secret=Secret(b""))
        (file,) = (tmp_path / "run/.tensorkiln").iterdir()
        assert file.stat().st_mode & 0o777 == 0o600
        assert member(worker, secret=secret_for(worker, tmp_path / "run")) == leading.result()
    assert not file.exists()
    assert [each.result() for each in everywhere(apart)] == [leading.result()] * 2  # with no folder


def test_a_silent_peer_is_lost(monkeypatch):
    monkeypatch.setenv("TENSORKILN_HEARTBEAT_TIMEOUT", "2")
    chief, worker = cluster(worker=2)
    thawed = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        leading = pool.submit(member, chief)
        link = rendezvous.convene(worker, Secret(b""), None, 60, 60)[0]
        monkeypatch.setattr(link, "_next", lambda: thawed.wait() and None)
        try:
            assert f"Worker 1 at {worker.own.endpoint} was lost (silent for 2 s)" in str(
                leading.exception(60)
            )
        finally:
            thawed.set()
            link.close()


def test_a_node_listens_only_on_its_address_unless_that_is_a_name():
    found = [rendezvous._interface(host)[1] for host in ("127.0.0.2", "localhost", "LocalHost")]
    assert found == ["127.0.0.2", "127.0.0.1", "0.0.0.0"]


def test_workers_that_see_the_same_gpus_share_them_out():
    offers = [("a", ["0", "1"]), ("b", ["0"]), ("a", ["0", "1"]), ("b", ["0"]), ("a", ["2", "3"])]
    assert [own_gpu(offers, rank) for rank in range(5)] == ["0", "0", "1", "0", "2"]
    with pytest.raises(ClusterError, match="3 workers on a share 2 GPUs"):
        own_gpu([offers[0]] * 3, 0)


def test_equal_data_has_equal_terms_however_it_is_held():
    def terms(data):
        return data_terms("the data", source_of(data))

    table = pa.table({"n": np.arange(400_000), "words": [["a"], None, [], ["b", "c"]] * 100_000})
    assert terms(table) == terms(pa.concat_tables([table[:7], table[7:]]))
    assert terms(table) != terms(pa.concat_tables([table[:-2], table[-1:], table[-2:-1]]))
    assert argument_terms({"fill": {"a": 1, "b": 2}}) == argument_terms({"fill": {"b": 2, "a": 1}})


def agreement(*copies):
    """The errors of nodes that each have one of the copies. The last node is a parameter server."""

    def agree(platform, data):
        team = JoinedTeam("run", platform, Secret(b""), 1)
        with team.assembled({}):
            team.agree_on({"the data": source_of(data)})

    with ThreadPoolExecutor(len(copies) + 1) as pool:
        nodes = zip(cluster(worker=len(copies), ps=1), [*copies, {"unread": [0]}], strict=True)
        ended = [pool.submit(agree, *each) for each in nodes]
    return [each.exception() and str(each.exception()) for each in ended]


def write_parquet(path, last):
    table = pa.table({"x": np.arange(3000), "y": [*[1] * 2999, last]})
    pq.write_table(
        table, path, row_group_size=1000, compression="none", use_dictionary=False, write_statistics=False
    )


WRITERS = {
    "rows.parquet": write_parquet,
    "rows.csv": lambda path, last: path.write_text("x,y\n" + "0,1\n" * 200_000 + f"0,{last}\n"),
    "rows.jsonl": lambda path, last: path.write_text('{"y": 1}\n' * 3000 + f'{{"y": {last}}}\n'),
    "rows": lambda path, last: tk.write_tfrecords({"y": [*[1] * 2999, last]}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_that_differ_in_their_last_value_are_refused(tmp_path, monkeypatch, name):
    copies = [tmp_path / folder / name for folder in ("one", "same", "other")]
    for path, last in zip(copies, (1, 1, 2), strict=True):
        path.parent.mkdir()
        WRITERS[name](path, last)
    for error in agreement(*copies):
        assert "The nodes differ in column 'y' of the data" in error
    monkeypatch.setattr(joined, "row_terms", None)  # equal bytes are not decoded
    assert agreement(*copies[:2]) == [None] * 3


def test_equal_bytes_with_other_names_are_refused_and_other_bytes_with_equal_rows_are_not(tmp_path):
    for copy, day in (("one", 2), ("two", 3)):
        for part in (1, day):
            (tmp_path / copy / f"day={part}").mkdir(parents=True)
            write_parquet(tmp_path / copy / f"day={part}" / "rows.parquet", 1)
        (tmp_path / f"{copy}.csv.gz").write_bytes(gzip.compress(b"x,y\n1,2\n", mtime=day))
    assert "differ in column 'day'" in agreement(tmp_path / "one", tmp_path / "two")[0]
    assert agreement(tmp_path / "one.csv.gz", tmp_path / "two.csv.gz") == [None] * 3
