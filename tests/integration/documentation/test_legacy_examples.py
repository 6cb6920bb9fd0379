"""Runs each program of examples/legacy as a user would, and calls its export in a process of its own.

The slow tests train on the real data if TENSORKILN_DATA is set, and otherwise on synthetic files.
"""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import drivers
import numpy as np
import pytest
import tensorflow as tf
from example_data import write_movielens, write_noisy_patterns, write_ratings_of_taste
from paths import EXAMPLES, SUPPORT

import tensorkiln as tk
from tensorkiln.compat._graph.events import scalars_in
from tensorkiln.storage import find_files

REAL = os.environ.get("TENSORKILN_DATA")
TAAS_SIGNATURE = "caicloud/tensorflow/model"
MISLEADING = (
    "after it was run by a session|build_tensor_info|/ is not in all_model|written to: .*saved_model.pb"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    inputs = tmp_path_factory.mktemp("loader") / "inputs.npz"
    with drivers.started(SUPPORT / "legacy_loader.py") as loader:

        def call(folder, signature="serving_default", **arrays):
            np.savez(inputs, **arrays)
            print(json.dumps([str(folder), str(inputs), signature]), file=loader.stdin, flush=True)
            return json.loads(loader.stdout.readline())

        yield call


@pytest.fixture
def run(tmp_path):
    def run(script, *flags, nodes=(), steps=None):
        launcher = (
            [*drivers.loopback_only(), sys.executable, "-m", "tensorkiln", "run", *nodes] if nodes else []
        )
        command = [*(launcher or [sys.executable]), EXAMPLES / script, *map(str, flags)]
        variables = drivers.environment(
            TF_MAX_STEPS=steps, TF_LOGDIR=tmp_path / "log", TF_CPP_MIN_LOG_LEVEL=1
        )
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=280
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert not re.search(MISLEADING, done.stderr), done.stderr
        return done.stdout

    return run


@pytest.fixture
def data(tmp_path):
    def folder(name, write_synthetic):
        if REAL:
            return Path(REAL).resolve() / name
        write_synthetic(tmp_path)
        return tmp_path

    return folder


def figure(name, printed):
    (value,) = re.findall(rf"{name}: (\S+)$", printed, re.MULTILINE)
    return float(value)


def steps_with(tag, folder):
    events = (event for file in find_files(folder / "events.*") for event in scalars_in(file))
    return sorted(step for step, values in events if tag in values)


def rmse(guesses, truth):
    return np.sqrt(np.mean(np.square(np.ravel(guesses) - truth)))


@pytest.mark.slow
def test_the_line_reads_its_asset_from_the_export(run, served, tmp_path):
    run("legacy/line_with_asset.py", "--export_dir", "first")
    export = (tmp_path / "first").rename(tmp_path / "moved")
    assert served(export, x=[0.0, 3.0]) == {"y": [2, 3.5], "unit": ["metres"] * 2}
    (export / "assets/unit.txt").write_text("feet")
    assert served(export, TAAS_SIGNATURE, x=[-4.0]) == {"y": [0], "unit": ["feet"]}
    scored = tk.predict(export, {"x": [-4.0]})
    assert (scored["y"].tolist(), scored["unit"].tolist()) == ([0], ["feet"])


@pytest.mark.slow
def test_two_inputs_and_three_outputs(run, served, tmp_path):
    run("legacy/three_outputs.py", "--export_dir", "export")
    found = served(tmp_path / "export", width=[2.0, 5.0], height=[3.0, 0.5])
    assert found == {"area": [6, 2.5], "perimeter": [10, 11], "cost": [29, 15]}
    scored = tk.predict(tmp_path / "export", {"width": [2, 5], "height": [3.0, 0.5]})
    assert {name: scored[name].tolist() for name in found} == found


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["", "-n 2 --ps 1", "-n 2 --ps 1 --sync"], ids=["alone", "async", "sync"])
def test_mnist_softmax(run, served, data, tmp_path, nodes):
    folder, steps = data("mnist", write_noisy_patterns), 3000 if REAL else 500
    flags = "--data_dir", folder, "--export_dir", "export"
    accuracy = figure(
        "Test accuracy", run("legacy/mnist_softmax.py", *flags, nodes=nodes.split(), steps=steps)
    )
    assert accuracy >= 0.90

    images, digits = (
        np.frombuffer(
            gzip.decompress((folder / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    logits = served(tmp_path / "export", image=images.reshape(-1, 784) / np.float32(255))["logits"]
    assert np.mean(np.argmax(logits, 1) == digits) == pytest.approx(accuracy, abs=2e-4)
    last = tf.train.load_variable(str(tmp_path / "log"), "global_step")
    summarised = steps_with("loss", tmp_path / "log")
    if nodes == "-n 2 --ps 1":  # the other worker may be in a step, and may have taken any of them
        assert last in (steps, steps + 1)
        assert summarised
    else:
        assert last == steps
        assert summarised == list(range(100, steps, 100))


def write_shuffled_ratings(folder):
    """In order, every tenth row would be all the ratings of some films."""
    write_ratings_of_taste(folder)
    header, *lines = (folder / "ratings.csv").read_text().splitlines()
    (folder / "ratings.csv").write_text("\n".join([header, *np.random.default_rng(0).permutation(lines)]))


@pytest.mark.slow
def test_factorisation(run, served, data, tmp_path):
    folder = data("movielens", write_shuffled_ratings)
    printed = run("legacy/factorisation.py", "--data_dir", folder, "--export_dir", "export", steps=3000)
    assert figure("Held-out RMSE", printed) < (0.9 if REAL else 0.3)  # the mean alone gives about 1

    users, films, ratings, _ = np.loadtxt(folder / "ratings.csv", delimiter=",", skiprows=1)[::10].T
    guesses = served(tmp_path / "export", user=users, film=films)["rating"]
    assert rmse(guesses, ratings) == pytest.approx(figure("Held-out RMSE", printed), abs=1e-4)
    assert steps_with("rmse", tmp_path / "log") == list(range(1, 3000, 100))


HOUSE = ["longitude", "latitude", "housing_median_age", "total_rooms", "population", "median_income"]


def write_houses(folder):
    features = np.random.default_rng(0).normal(50, 10, (1000, len(HOUSE)))
    table = np.column_stack([features, 10_000 * (features[:, 5] - features[:, 0] + 20)])
    header = ",".join([*HOUSE, "median_house_value"])
    np.savetxt(folder / "housing.csv", table, delimiter=",", header=header, comments="")


@pytest.mark.slow
def test_the_experiment(run, served, data, tmp_path):
    folder = data("california-housing", write_houses)
    printed = run("legacy/housing_experiment.py", "--data_dir", folder, "--export_dir", "export", steps=2000)
    houses = np.genfromtxt(folder / "housing.csv", delimiter=",", names=True)[::5]
    assert figure("Held-out RMSE", printed) < 0.65 * houses["median_house_value"].std()

    features = [{name: {"float_list": {"value": [house[name]]}} for name in HOUSE} for house in houses]
    records = [tf.train.Example(features={"feature": each}).SerializeToString().hex() for each in features]
    (guesses,) = served(tmp_path / "export", TAAS_SIGNATURE, inputs=records).values()
    found = rmse(np.multiply(guesses, 100_000), houses["median_house_value"])
    assert found == pytest.approx(figure("Held-out RMSE", printed), rel=1e-3)
    scored = tk.predict(tmp_path / "export", {name: houses[name] for name in HOUSE})
    np.testing.assert_allclose(scored["prediction"], np.ravel(guesses), atol=1e-5)


def share_in_order(records, scores):
    right = []
    for record, row in zip(records, scores, strict=True):
        context = tf.train.SequenceExample.FromString(record).context
        ratings = np.array(context.feature["item_relevance"].float_list.value)
        better, worse = np.nonzero(ratings[:, None] > ratings)
        right += list(np.take(row, better) > np.take(row, worse))
    return np.mean(right)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_recommender(run, served, data, tmp_path):
    run("ranking/prepare.py", "--data-dir", data("movielens", write_movielens), "--output-dir", "lists")
    flags = ["--data_dir", "lists", "--model_dir", "run", "--max_steps", 150, "--check_steps", 150]

    def shares(*more):
        printed = run("legacy/recommender.py", *flags, *more)
        found = re.findall(r"^Step (\d+), (\w+): (\S+)", printed, re.MULTILINE)
        return {(int(step), part): float(share) for step, part, share in found}, printed.split()[-1]

    averaged, _ = shares("--ema_decay", 0.98)
    assert list(averaged) == [(0, "train"), (150, "train"), (0, "evaluation"), (150, "evaluation")]
    assert averaged[150, "evaluation"] > (0.6 if REAL else 0.9)  # a random order gives 0.5
    assert steps_with("ordered_pairs", tmp_path / "run/eval_evaluation") == [0, 150]

    # Resumed without averages: the same checkpoint now scores otherwise, and the export as the last evaluation.
    plain, export = shares("--max_steps", 152)
    assert [step for step, _ in plain] == [150, 152] * 2
    assert not REAL or plain[150, "train"] != averaged[150, "train"]
    files = sorted(map(str, (tmp_path / "lists/evaluation").glob("part-r-*")))
    records = list(tf.data.TFRecordDataset(files).as_numpy_iterator())
    scores = served(tmp_path / export, records=[record.hex() for record in records])["scores"]
    assert share_in_order(records, scores) == pytest.approx(plain[152, "evaluation"], abs=3e-4)
