"""The ranking example: its lists, its resumed run and its figures."""

import re
import runpy
import sys

import pytest
from example_data import real_data, write_movielens  # noqa: F401
from paths import EXAMPLES

import tensorkiln as tk

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
EXAMPLE = EXAMPLES / "ranking"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE / script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLE)
    return run


def figures(printed):
    return {name: float(value) for name, value in re.findall(r"^NDCG@10 of (.+): (\S+)$", printed, re.M)}


def assert_split_by_time(data, watched):
    for part in ("train", "evaluation"):
        expected = []
        for user, films in watched.items():
            cut = len(films) * 4 // 5
            start, stop = (0, cut) if part == "train" else (cut, len(films))
            for first in range(start, stop - 1, 20):
                expected.append((user, films[first : min(first + 20, stop)], films[: min(first, cut)][-20:]))
        found = [
            (row["user"], [*map(int, row["item_id"])], [*map(int, row["user_history_item_id"])])
            for row in tk.read_tfrecords(data / part).to_pylist()
        ]
        assert sorted(found) == sorted(expected)


def test_on_synthetic_files(run, tmp_path):
    watched, data = write_movielens(tmp_path), tmp_path / "lists"
    run("prepare.py", "--data-dir", tmp_path, "--output-dir", data)
    assert_split_by_time(data, watched)
    assert sorted(tk.vocabulary(data / "vocabularies" / "item_title_voc_file")) == [
        "amélie",
        "even",
        "ii",
        "odd",
    ]

    (tmp_path / "glove.txt").write_text("odd 1.0 0.0\neven 0.0 1.0\nii 0.1 0.1\n")
    flags = ["--data-dir", data, "--model-dir", tmp_path / "run", "--embedding-file", tmp_path / "glove.txt"]
    flags += ["--batch-size", 200, "--check-steps", 4, "--learning-rate", 0.01, "--ema-decay", 0.5]
    flags += ["--embedding-size", 4, "--lstm-size", 4, "--hidden-sizes", 16, "--workers", 1]
    first, second = (run("train.py", *flags, "--max-steps", steps) for steps in (4, 30))
    steps = [re.findall(r"^Step \d+: .*", printed, re.M) for printed in (first, second)]
    assert len(steps[0]) == 4
    assert steps[1][:4] == steps[0]
    assert len(list((tmp_path / "run" / "export").iterdir())) == 2

    found = figures(second)
    assert found["the model"] > 0.95 > 0.8 > max(found["a random order"], found["popularity"])
    # Keras's metric on padded batches with the averaged weights, and scikit-learn's on the export's trimmed scores.
    assert float(steps[1][-1].split()[-3]) == pytest.approx(found["the model"], abs=2e-4)


def test_on_movielens(run, real_data, tmp_path):  # noqa: F811
    run("prepare.py", "--data-dir", real_data / "movielens", "--output-dir", tmp_path)
    found = figures(run("train.py", "--data-dir", tmp_path))
    assert found["the model"] > found["popularity"] + 0.02 > found["a random order"] + 0.04
