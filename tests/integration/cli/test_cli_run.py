"""`tensorkiln run`, with real nodes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import drivers
import psutil
import pytest

from tensorkiln.cli import main
from tensorkiln.driver.script.node import Script
from tensorkiln.spark.scripts import files_of

PREAMBLE = """
    import json, os, signal, socket, subprocess, sys, time
    from pathlib import Path

    config = json.loads(os.environ["TF_CONFIG"])
    role, rank = config["task"]["type"], config["task"]["index"]

    def wait_for(*names):
        while not all(map(os.path.exists, names)):
            time.sleep(0.02)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda body: str(drivers.write(tmp_path / "my code" / "job.py", PREAMBLE, body))


def test_every_node_learns_its_place_and_only_servers_are_not_waited_for(write, capsys, tmp_path):
    script = write("""
        import beside

        if role != "evaluator":
            host, port = config["cluster"][role][rank].split(":")
            socket.socket().bind(("", int(port)))
        print("to stderr", file=sys.stderr)
        facts = sys.argv[1:], config, os.environ["TENSORKILN_SYNC"], __name__, beside.NAME, sys.stdin.read()
        print(json.dumps(facts))
        Path(f"{role}{rank}").write_text(str(os.getpid()))
        wait_for("ps0", "ps1", "worker0", "worker1")
        if (role, rank) == ("ps", 1):
            time.sleep(600)
        if role == "evaluator":
            import psutil

            while any(psutil.pid_exists(int(Path(f"worker{n}").read_text() or 1)) for n in (0, 1)):
                time.sleep(0.02)
            time.sleep(1)
            Path("evaluated").touch()
    """)
    drivers.write(tmp_path / "my code" / "beside.py", "NAME = 'beside'")
    words = ["--p", "-n", "r{rank}", "--", "{other} $HOME `a b`", "--help"]
    assert main(["run", "-n", "2", "--ps", "2", "--evaluator", "--sync", script, *words]) == 0
    out, err = capsys.readouterr()
    seen = {name: json.loads(text) for name, text in re.findall(r"^\[(.*?)\] (.*)", out, re.MULTILINE)}
    assert sorted(seen) == ["evaluator 0", "ps 0", "ps 1", "worker 0", "worker 1"]
    cluster = seen["worker 0"][1]["cluster"]
    assert list(cluster) == ["worker", "ps"] and len({*cluster["worker"], *cluster["ps"]}) == 4
    for name, facts in seen.items():
        role, rank = name.split()
        config = {"cluster": cluster, "task": {"type": role, "index": int(rank)}}
        assert facts == [[*words[:2], f"r{rank}", *words[3:]], config, "1", "__main__", "beside", ""]
    assert "[worker 1] to stderr\n" in err
    assert Path("evaluated").exists()
    assert_ended(Path("ps1").read_text())


def test_each_kind_of_loss_restarts_the_gang_and_the_first_failure_gives_the_code(write, capsys, caplog):
    script = write("""
        with open(f"{role}{rank}", "a") as starts:
            attempt = starts.tell()
            starts.write(".")
        Path(f"{role}{rank}-{attempt}").touch()
        wait_for(*(f"{name}-{attempt}" for name in ("ps0", "worker0", "worker1")))
        if (attempt, role, rank) == (0, "ps", 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if (attempt, role, rank) == (1, "worker", 1):
            print("last words")
            os._exit(75)
        if (attempt, role, rank) == (1, "worker", 0):
            time.sleep(2)
            sys.exit(9)
        time.sleep(600)
    """)
    assert main(["run", "-n", "2", "--ps", "1", "--max-restarts", "1", script]) == 75
    out, err = capsys.readouterr()
    assert out == "[worker 1] last words\n"
    assert "Restart 1 of 1: ps 0 was killed by SIGKILL" in caplog.text
    assert err.endswith("tensorkiln: worker 1 exited with code 75, and --max-restarts 1 is spent.\n")


def test_by_default_a_kill_restarts_and_a_scripts_own_error_does_not(write, caplog):
    script = write("""
        if os.path.exists("began"):
            sys.exit(4)
        Path("began").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert main(["run", script]) == 4
    assert [record.getMessage()[:14] for record in caplog.records] == ["Restart 1 of 3"]


@pytest.mark.slow
def test_a_frozen_script_is_started_again_and_a_signal_gives_a_shells_code(write, caplog, monkeypatch):
    monkeypatch.setenv("TENSORKILN_HEARTBEAT_TIMEOUT", "4")
    script = write("""
        if os.path.exists("began"):
            os.kill(os.getpid(), signal.SIGKILL)
        Path("began").touch()
        os.kill(os.getpid(), signal.SIGSTOP)
    """)
    assert main(["run", "--max-restarts", "1", script]) == 137
    assert "worker 0 was frozen for 4 s" in caplog.text


@pytest.mark.parametrize(
    ("sent", "code", "saves"),
    [
        (signal.SIGINT, 130, False),
        (signal.SIGTERM, -signal.SIGTERM, True),
        (signal.SIGKILL, -signal.SIGKILL, False),
    ],
)
def test_a_signal_leaves_no_process(write, sent, code, saves):
    script = write("""
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(1)))
        subprocess.Popen(["sleep", "600"])
        print("ready")
        time.sleep(600)
    """)
    # A test runner in the background ignores SIGINT, and its children would too.
    start = (
        "import signal, sys; signal.signal(2, signal.default_int_handler); from tensorkiln.cli import main"
    )
    launcher = [sys.executable, "-c", f"{start}; sys.exit(main())", "run", "--max-restarts", "3"]
    with drivers.started(Path(script), launcher, subprocess.PIPE) as command:
        assert command.stdout.readline() == "[worker 0] ready\n"
        family = psutil.Process(command.pid).children(recursive=True)
        assert ["sleep", "600"] in [each.cmdline() for each in family]
        command.send_signal(sent)
        out, err = command.communicate(timeout=drivers.SECONDS)
    assert (command.returncode, out, err) == (code, "[worker 0] saved\n" if saves else "", "")
    drivers.wait_until(lambda: all(map(drivers.has_ended, family)))


def test_workers_get_a_gpu_each_and_other_nodes_none(write, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    script = write("print(os.environ['CUDA_VISIBLE_DEVICES'])")
    assert main(["run", "--gpus", "--evaluator", script]) == 0
    assert sorted(capsys.readouterr().out.splitlines()) == ["[evaluator 0] -1", "[worker 0] 5"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no script to run"),
        (["python", "SCRIPT"], "'python' is not a file"),
        (["."], "'.' is not a file"),
        (["--platform", "gemini", "--ps", "1", "SCRIPT"], "only workers"),
        (["--gpus", "-n", "2", "SCRIPT"], "--gpus needs 2 GPUs.*Lower -n"),
        (["--spark", "local[2]", "SCRIPT"], "needs Java 17.*leave out --spark"),
    ],
)
def test_what_cannot_run_is_refused(write, words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert main(["run", *(write("") if word == "SCRIPT" else word for word in words)]) == 1
    assert re.fullmatch(f"tensorkiln: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("words", [["-n", "0"], ["--ps", "-1"], ["--max-restarts", "x"], ["--spark", ""]])
def test_a_senseless_flag_is_named(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words, "job.py"])
    assert f"argument {words[0]}" in capsys.readouterr().err


def test_a_missing_tf_keras_says_what_to_install(write, capsys, monkeypatch, tmp_path):
    drivers.write(tmp_path / "site" / "sitecustomize.py", "import sys; sys.modules['tf_keras'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert main(["run", "--legacy-keras", write("")]) == 1
    assert "pip install 'tensorkiln[legacy]'" in capsys.readouterr().err


def test_a_script_travels_with_its_modules_to_a_host_that_lacks_them_or_has_others(tmp_path):
    sent = {
        "job": "import first\ndef later():\n    from deep.er import est",
        "first.py": "import second.part",
        "second/part.py": "from . import other",
        "second/other.py": "",
        "deep/er/est.py": "",
        "named_in_a_string.py": "not Python",
    }
    for name, text in (sent | {"unrelated/module.py": "", "second/rows.csv": ""}).items():
        drivers.write(tmp_path / "code" / name, text)
    path = tmp_path / "code" / "job"
    script = Script(path, [], tmp_path, files_of(path))
    assert script.files.keys() == sent.keys()
    assert script.placed(tmp_path / "scratch") == (path, tmp_path)
    drivers.write(tmp_path / "code" / "second" / "other.py", "stale = True")
    copy, folder = script.placed(tmp_path / "scratch")
    assert copy.is_relative_to(tmp_path / "scratch") and folder is None
    assert {name: (copy.parent / name).read_text() for name in sent} == sent


def assert_ended(pid):
    drivers.wait_until(lambda: not os.path.exists(f"/proc/{pid}/cwd"))
