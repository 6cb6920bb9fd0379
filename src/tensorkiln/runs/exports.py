"""The numbered SavedModels under export/."""

import json

from tensorkiln.storage import Files, Folder, MissingError, is_saved_model, versions

# An object store has no hidden sibling, so a note tells our half-written export from a user's folder.
_NOTE = "exporting-"
_MANIFEST = "assets.extra/tensorkiln.json"


def run_of(export: Folder) -> str | None:
    """Returns the run that an export says it came from. None if it names none."""
    try:
        return str(json.loads(export.read(_MANIFEST))["origin"]["run"])
    except (MissingError, ValueError, KeyError, TypeError):  # loading it reports any damage
        return None


def publish(exports: Folder, private: Folder, files: Files) -> Folder:
    version = max(map(int, versions(exports)), default=0) + 1
    target, note = exports / str(version), f"{_NOTE}{version}"
    if not exports.renames:
        private.write(note, b"")
    target.publish(files, last="saved_model.pb")
    private.remove(note)
    return target


def sweep(exports: Folder, private: Folder) -> None:
    exports.sweep()
    for note in private.names():
        if note.startswith(_NOTE):
            target = exports / note.removeprefix(_NOTE)
            if not is_saved_model(target):
                target.delete()
            private.remove(note)
