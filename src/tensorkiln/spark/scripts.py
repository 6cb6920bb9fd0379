"""Gathers the files that a script needs on an executor that shares no disk with the driver."""

import contextlib
from pathlib import Path

from tensorkiln.spark.code import imports_in


def files_of(script: Path) -> dict[str, bytes]:
    """Reads the script, the modules beside it and the packages there that it imports, by relative path."""
    folder = script.parent
    files = {script.name: script.read_bytes()}
    waiting, seen = list(files), {""}  # a relative import stays in a package that is sent whole

    def add(paths: list[Path]) -> list[str]:
        names = []
        for path in paths:
            name = path.relative_to(folder).as_posix()
            with contextlib.suppress(OSError):  # what cannot be read cannot be imported here either
                files[name] = path.read_bytes()
                names.append(name)
        return names

    for name in waiting:
        imported = {module.partition(".")[0] for module in imports_in(files[name], "")}
        for top in sorted(imported - seen):
            seen.add(top)
            waiting += add([folder / f"{top}.py", *(folder / top).rglob("*.py")])
    add([path for path in folder.glob("*.py") if path.is_file()])
    return files
