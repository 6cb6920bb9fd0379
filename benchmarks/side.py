"""The measuring process: `python -m benchmarks.side MODULE.FUNCTION`, started in an empty folder."""

import importlib
import json
import sys
from pathlib import Path

from benchmarks import network

if __name__ == "__main__":
    network.bring_loopback_up()
    name, *arguments = sys.argv[1].split()
    module, function = name.split(".")
    folder = Path.cwd()
    figures = getattr(importlib.import_module(f"benchmarks.{module}"), function)(folder, *arguments)
    (folder / "figures.json").write_text(json.dumps(figures))
