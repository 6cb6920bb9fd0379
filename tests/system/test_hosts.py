"""Real executors on separate hosts, with no shared disk. `pytest -s` shows the figures."""

import hosts
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def findings():
    if reason := hosts.why_not():
        pytest.skip(reason)
    return hosts.findings("hosts_scenario.py", TENSORKILN_HEARTBEAT_TIMEOUT="12")


def test_the_workers_are_on_other_hosts_and_cannot_see_the_run(findings):
    seen = {(name, address.split(":")[0], sees) for name, address, sees in findings["hosts"]["seen"]}
    lost = findings["disturbed"]["restarts"][-1]["host"]
    assert seen == {(name, hosts.ADDRESSES[name], False) for name in hosts.WORKERS if name != lost}


def test_each_fault_costs_one_restart_that_names_it(findings):
    killed, link, host = findings["disturbed"]["restarts"]
    assert f"on {killed['host']} closed its connection" in killed["reason"]
    assert "lost touch with a peer" in link["reason"]
    assert f"on {host['host']} sent no heartbeat" in host["reason"]


def test_the_disturbed_run_ends_with_the_bits_of_the_calm_one(findings):
    calm, disturbed = findings["calm"], findings["disturbed"]
    assert calm["restarts"] == []
    assert disturbed["weights"] == calm["weights"]
    assert disturbed["history"] == calm["history"]
    assert calm["history"]["loss"][-1] < calm["history"]["loss"][0] / 2


def test_the_model_reaches_the_executors_that_score(findings):
    assert findings["predict"]["ids"] == 4000
    assert findings["predict"]["error"] < 1e-5


def test_too_few_slots_gives_both_numbers_and_leaves_the_cluster_clean(findings):
    message = findings["too few slots"]["message"]
    assert "needs 3" in message and "at most 2" in message
    assert findings["afterwards"] == {"rows": 4000, "leftovers": 0}
