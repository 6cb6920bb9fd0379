"""A writer of TFRecords that is killed."""

import subprocess
import sys

from written_records import names_in

import tensorkiln as tk
from tensorkiln.errors import StorageError

KILLED = """
import itertools, os, shutil, signal, sys
import tensorkiln as tk
from tensorkiln.data.formats.tfrecord import writer
from tensorkiln.storage.disk import Disk

writer.PART_BYTES = writer._MOST_ROWS = 1
tk.write_tfrecords({"n": [1, 2, 3]}, "old")
for last in itertools.count():
    shutil.copytree("old", str(last))
    if not os.fork():
        steps = itertools.count()
        def dying(step):
            return lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == last else step(*a)
        Disk.put, Disk.rename, Disk.remove = map(dying, (Disk.put, Disk.rename, Disk.remove))
        tk.write_tfrecords({"n": [4, 5]}, str(last), overwrite=True)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def test_a_kill_at_any_step_leaves_the_old_rows_or_a_refusal(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, check=True, timeout=200)
    outcomes = []
    for folder in sorted(tmp_path.glob("[0-9]*"), key=lambda path: int(path.name)):
        try:
            outcomes.append(str(tk.read_tfrecords(folder)["n"].to_pylist()))
        except StorageError:
            outcomes.append("refused")
            assert not (folder / "_SUCCESS").exists()
        tk.write_tfrecords({"n": [6]}, folder, overwrite=True)
        assert len(names_in(folder)) == 3
    assert list(dict.fromkeys(outcomes)) == ["[1, 2, 3]", "refused", "[4, 5]"]
