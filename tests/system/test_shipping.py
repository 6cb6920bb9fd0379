"""The package as a user installs it, run from outside the checkout."""

import csv
import io
import json
import re
import zipfile

import drivers
import installs
import pytest
from installs import Environment
from paths import FIXTURES, ROOT

# The first run downloads TensorFlow and PySpark.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

LOCAL_JOB = """
    import keras
    import tensorkiln as tk

    def build():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.3), "mse")
        return model

    result = tk.fit(build, "line.csv", label="y", workers=2, epochs=60, batch_size=16, model_dir="run")
    tk.write_tfrecords(tk.predict(result, "new.csv"), "records")
    print([round(value, 2) for value in tk.read_tfrecords("records")["prediction"].to_pylist()])
    print(round(tk.evaluate(result, "line.csv")["loss"], 4))
"""
REFUSALS = """
    import json
    import tensorkiln as tk

    errors = {}
    for code in json.load(open("asked.json")):
        try:
            exec(code)
        except tk.TensorkilnError as error:
            errors[code] = str(error)
    print(json.dumps(errors))
"""
NEEDS = {
    "tk.run(print, spark='local[1]')": "spark",
    "tk.fit(print, {'x': [1.0]}, spark='local[1]')": "spark",
    "tk.read_tfrecords('.', spark='local[1]')": "spark",
    "import tensorkiln.ml": "spark",
    "from tensorkiln.compat import dfutil": "spark",
    "from tensorkiln.compat import pipeline": "spark",
    "from tensorkiln.compat import tf1; tf1.layers.dense": "legacy",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return installs.repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory, wheel):
    return Environment(tmp_path_factory.mktemp("bare")).create(*installs.dependencies()).install(wheel)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, repository):
    folder = tmp_path_factory.mktemp("wheel")
    installs.dependencies()[0].pip("wheel", "--no-deps", "--wheel-dir", folder, repository)
    (wheel,) = folder.iterdir()
    return wheel


def assert_only_its_copy_ran(environment):
    imports = environment.imports()
    assert [each for each in imports if not each[3].startswith(f"{environment.packages}/tensorkiln")] == []
    trainers = {pid for pid, words, name, _ in imports if is_node(words) and name == "tensorkiln.train.loop"}
    assert trainers


def is_node(words):
    """Workers are forks, which run what their server has imported."""
    return "tensorkiln.cluster.fork_server" in words


def test_the_wheel_holds_every_file_and_the_licence(wheel):
    source = ROOT / "src"
    files = [path for path in (source / "tensorkiln").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
        (licence,) = (archive.read(name) for name in archive.namelist() if name.endswith("/LICENSE"))
    assert held == {path.relative_to(source).as_posix() for path in files}
    assert "tensorkiln/py.typed" in held
    assert licence == (ROOT / "LICENSE").read_bytes()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_readmes_first_example(origin, wheel, repository, tmp_path):
    # Older pips refuse a git URL with no host.
    url = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{repository}"
    environment = Environment(tmp_path / "environment").create(*installs.dependencies("spark"))
    environment.install(f"tensorkiln[spark] @ {url}")
    (record,) = environment.packages.glob("tensorkiln-*.dist-info/direct_url.json")
    assert ("vcs_info" in json.loads(record.read_text())) == (origin == "git")

    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    job = drivers.write(tmp_path / "work" / "job.py", example[1])
    out = environment.run("python", job, cwd=job.parent, java=True).stdout
    assert re.search(r"\| *prediction\|", out)
    shown = environment.run("tensorkiln", "inspect", "runs/first", "--json", cwd=job.parent, java=True)
    run = json.loads(shown.stdout)
    assert run["workers"] == 2 and run["exports"]
    assert run["metrics"]["loss"] < 0.01  # the label's variance is 0.049

    assert_only_its_copy_ran(environment)
    in_tasks = {name for _, words, name, _ in environment.imports() if "pyspark.daemon" in words}
    assert {"tensorkiln.cluster.agent", "tensorkiln.scoring.scorer"} <= in_tasks


def test_with_no_extra_and_no_java_it_trains_and_scores(bare, tmp_path):
    def run(*words):
        return bare.run(*words, cwd=tmp_path, java=False).stdout

    absent = ["pyspark", "pandas", "sklearn", "scipy", "matplotlib", "tf_keras", "uvicorn", "pytest"]
    look = (
        f"import importlib.util as u, shutil; print([*filter(u.find_spec, {absent})], shutil.which('java'))"
    )
    assert run("python", "-c", look) == "[] None\n"

    drivers.write(tmp_path / "line.csv", "x,y", *(f"{n / 32 - 1},{n / 16 - 1}" for n in range(64)))
    drivers.write(tmp_path / "new.csv", "x", "0.5", "1.5")
    assert run("python", drivers.write(tmp_path / "job.py", LOCAL_JOB)).endswith("[2.0, 4.0]\n0.0\n")
    assert_only_its_copy_ran(bare)

    scored = csv.DictReader(io.StringIO(run("tensorkiln", "predict", "run", "new.csv")))
    assert [float(row["prediction"]) for row in scored] == pytest.approx([2, 4], abs=0.01)
    assert json.loads(run("tensorkiln", "inspect", "run", "--json"))["step"] == 240
    hello = drivers.write(tmp_path / "hello.py", "print('hello')")
    assert sorted(run("tensorkiln", "run", "-n", "2", hello).splitlines()) == [
        f"[worker {rank}] hello" for rank in (0, 1)
    ]
    assert run("tensorkiln", "--version") == f"tensorkiln {installs.PROJECT['version']}\n"
    assert re.search(r"(?s)note +PySpark.*note +Java.*No problems found", run("tensorkiln", "doctor"))


def test_a_call_that_needs_an_extra_names_it(bare, tmp_path):
    (tmp_path / "asked.json").write_text(json.dumps(list(NEEDS)))
    done = bare.run("python", drivers.write(tmp_path / "job.py", REFUSALS), cwd=tmp_path, java=False)
    assert {code: extra_in(error) for code, error in json.loads(done.stdout).items()} == NEEDS


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        (["serve", FIXTURES / "export-v2"], "serve"),
        (["run", "--spark", "local[1]", "job.py"], "spark"),
        (["run", "--legacy-keras", "job.py"], "legacy"),
    ],
    ids=["serve", "spark", "legacy"],
)
def test_a_command_that_needs_an_extra_names_it(bare, tmp_path, words, extra):
    (tmp_path / "job.py").touch()
    error = bare.run("tensorkiln", *words, cwd=tmp_path, java=False, code=1).stderr
    assert extra_in(error) == extra and "Traceback" not in error


def extra_in(error):
    found = re.search(r"(?:extra `|tensorkiln\[)(\w+)", error)
    return found[1] if found else error
