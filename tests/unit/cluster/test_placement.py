import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.cluster.placement import HostResources, local_gpus, place
from tensorkiln.errors import ClusterError

EIGHT = tuple(range(8))


@given(st.integers(1, 64), st.integers(1, 16))
def test_nodes_on_one_host_never_oversubscribe_it(cores, nodes):
    placements = place([HostResources("a", tuple(range(cores)))] * nodes, 0)
    assert {each.threads for each in placements} == {max(1, cores // nodes)}
    pinned = [core for each in placements for core in each.pinned or ()]
    assert len(set(pinned)) == len(pinned) == (cores // nodes * nodes if nodes > 1 else 0)


def test_each_host_is_divided_by_itself():
    placements = place([HostResources("a", EIGHT), HostResources("b", EIGHT), HostResources("a", EIGHT)], 0)
    assert [(each.threads, each.pinned) for each in placements] == [(4, EIGHT[:4]), (8, None), (4, EIGHT[4:])]


def test_a_quota_limits_the_threads_and_pins_nothing():
    assert [(each.threads, each.pinned) for each in place([HostResources("a", EIGHT, quota=4)] * 2, 0)] == [
        (2, None)
    ] * 2


def test_only_gpu_workers_see_a_gpu():
    hosts = [
        HostResources("a", EIGHT, gpu="0"),
        HostResources("b", EIGHT, gpu="0"),
        HostResources("b", EIGHT, gpu="1"),
    ]
    assert [each.environment()["CUDA_VISIBLE_DEVICES"] for each in place(hosts, 2)] == ["0", "0", "-1"]


@pytest.mark.parametrize("gpus", [("0", "0"), ("0", None)])
def test_a_shared_or_missing_gpu_is_refused(gpus):
    with pytest.raises(ClusterError, match=r"spark\.task\.resource\.gpu\.amount=1"):
        place([HostResources("a", EIGHT, gpu=gpu) for gpu in gpus], 2)


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("3", 1)])
def test_too_few_local_gpus_gives_both_numbers(monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(ClusterError, match=f"needs 2 GPUs.*can see {count}"):
        local_gpus(2)
