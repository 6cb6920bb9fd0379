"""Dynamic allocation on a standalone master, with executors behind a firewall. `pytest -s` shows the findings."""

import re

import hosts
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
EVERY_ROW_ONCE = [1000, sum(range(1000))]
SECOND_NETWORK = r"10\.88\.0\.\d[: ]2100[0-3]"


@pytest.fixture(scope="module")
def findings():
    if reason := hosts.why_not():
        pytest.skip(reason)
    return hosts.findings("hosts_dynamic.py")


def test_the_gang_forms_from_no_executor_and_a_lost_one_costs_one_restart(findings):
    loss = findings["loss"]
    assert loss["before"] == []
    assert [totals for totals, _ in loss["values"]] == [EVERY_ROW_ONCE] * 2
    (restart,) = loss["restarts"]
    assert f"worker 1 on {findings['victim']['host']} closed its connection" in restart


def test_more_nodes_than_the_limit_allows_are_refused_before_any_executor_starts(findings):
    assert re.search(r"needs 5 .* has 4\..*maxExecutors", findings["beyond the limit"]["message"])


def test_a_gang_that_never_fills_times_out_and_frees_its_slots(findings):
    assert re.search(
        r"needs 4 .* started [0-3] of its tasks in 8 s.*maxExecutors", findings["timeout"]["message"]
    )
    assert findings["afterwards"] == {"rows": 1000, "leftovers": 0}


def test_the_doctor_names_the_closed_links_and_the_remedy(findings):
    doctor = findings["doctor"]
    assert doctor["code"] == 1 and doctor["output"].endswith("1 problem found.\n")
    assert doctor["output"].count("has the driver's Python and packages") == 2
    assert len(re.findall(r"\w+ cannot reach 10\.77\.0\.\d:2100[0-3]", doctor["output"])) == 2
    assert "TENSORKILN_NODE_HOST" in doctor["output"]


def test_the_drivers_settings_take_the_ring_through_the_firewall(findings):
    values = findings["second network"]["values"]
    assert [totals for totals, _ in values] == [EVERY_ROW_ONCE] * 2
    assert all(re.fullmatch(SECOND_NETWORK, address) for _, address in values)
    assert re.search(r"'ib0', but \w+ has only .*eth1 \(10\.88", findings["no such interface"]["message"])


def test_a_script_and_its_modules_reach_hosts_that_share_no_disk(findings):
    assert findings["run"]["code"] == 0
    assert re.fullmatch(rf"\[worker 0\] shipped {SECOND_NETWORK}\n", findings["run"]["output"])
