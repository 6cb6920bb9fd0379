"""Real signals to real drivers and workers."""

import json
import random
import signal
import subprocess
import sys
from collections import Counter

import pytest
import stateful
from events import assert_no_step_twice
from paths import SUPPORT

from tensorkiln.runs import RunFolder

SIGNALLED = """
import os, signal, sys, stateful
driver = os.getpid()
stateful.fit(
    sys.argv[1],
    stateful.At(7, lambda model: stateful.rank() == 1 and os.kill(os.getpid(), signal.SIGTERM)),
    stateful.At(13, lambda model: stateful.rank() == 0 and os.kill(driver, signal.SIGTERM)),
    epochs=1000,
)
print("fit returned")
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=SUPPORT, capture_output=True, text=True)


@pytest.mark.slow
def test_sigterm_saves_and_then_restarts_a_worker_or_ends_the_driver(tmp_path):
    driver = python("-c", SIGNALLED, tmp_path / "stopped")

    assert (driver.returncode, driver.stdout) == (-signal.SIGTERM, ""), driver.stderr
    run = RunFolder(tmp_path / "stopped").describe()
    assert [each["reason"] for each in run["restarts"]] == ["worker 1 was killed by SIGTERM"]
    assert [each["step"] for each in run["checkpoints"]] == [7, run["step"]]
    assert run["step"] >= 13
    assert not run["leased"]
    assert "Resuming from step 7." in driver.stderr
    assert f"Stopped by SIGTERM. Step {run['step']} is saved" in driver.stderr

    # In other processes, so the custom layer's digest is also shown to raise no false alarm.
    for name in ("stopped", "undisturbed"):
        stateful.fit(tmp_path / name, epochs=run["epoch"] + 2)
    stateful.assert_same_run(tmp_path / "stopped", tmp_path / "undisturbed")
    assert_no_step_twice(tmp_path / "stopped")


def planned_kills():
    chance = random.Random(0)
    kinds = [
        *[("driver", "any")] * 3,
        *[("driver", "write")] * 3,
        *[(f"worker {rank}", "any") for rank in (0, 1)] * 5,
        *[(f"worker {rank}", moment) for rank in (0, 1) for moment in ("write", "handover")],
    ]
    chance.shuffle(kinds)
    return [
        {
            "victim": victim,
            "moment": moment,
            "step": 130 * number + chance.randrange(130),
            "delay": chance.uniform(0, 0.08),
            "syncs": chance.randrange(4),
        }
        for number, (victim, moment) in enumerate(kinds)
    ]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_twenty_kills_end_in_the_undisturbed_run(tmp_path):
    def drivers_needed(name, kills):
        plan = tmp_path / f"{name}.json"
        plan.write_text(json.dumps(kills))
        for count in range(1, len(kills) + 2):
            driver = python("killed_driver.py", tmp_path / name, plan)
            assert driver.returncode in (0, -signal.SIGKILL), driver.stderr
            assert "Skipping" not in driver.stderr  # no kill leaves a damaged checkpoint
            if driver.returncode == 0:
                return count

    assert drivers_needed("undisturbed", []) == 1
    assert drivers_needed("killed", planned_kills()) == 7

    done = [json.loads(line) for line in (tmp_path / "killed.done").read_text().splitlines()]
    run = RunFolder(tmp_path / "killed").describe()
    assert len(done) == 20
    assert [each["reason"].partition(" was killed by SIGKILL")[0] for each in run["restarts"]] == [
        kill["victim"] for kill in done if kill["victim"] != "driver"
    ]
    assert all(kill["saving"] for kill in done if kill["moment"] != "any")
    assert len(run["exports"]) == 1
    stateful.assert_same_run(tmp_path / "killed", tmp_path / "undisturbed")
    assert_no_step_twice(tmp_path / "killed")
    print(f"\n20 kills in {run['step']} steps, and the same weights to the bit:")
    for victim, count in sorted(Counter(kill["victim"] for kill in done).items()):
        saving = sum(kill["saving"] for kill in done if kill["victim"] == victim)
        print(f"  {victim}: {count}, of which {saving} during a save")
