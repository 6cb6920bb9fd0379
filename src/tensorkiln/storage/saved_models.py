"""Finds the SavedModel that a path means."""

import os

from tensorkiln.errors import StorageError
from tensorkiln.storage.folder import Folder


def is_saved_model(folder: Folder) -> bool:
    return folder.has("saved_model.pb") or folder.has("saved_model.pbtxt")


def versions(folder: Folder) -> list[str]:
    """The children whose names are numbers, lowest first, finished or not."""
    return sorted((name for name in folder.names() if name.isascii() and name.isdigit()), key=int)


def newest_version(folder: Folder) -> Folder | None:
    return next(filter(is_saved_model, (folder / name for name in reversed(versions(folder)))), None)


def find_saved_model(path_or_uri: str | os.PathLike[str] | Folder) -> Folder:
    """Takes a SavedModel, a folder of numbered versions, or a run's model_dir."""
    folder = Folder(path_or_uri)
    if is_saved_model(folder):
        return folder
    if found := newest_version(folder) or newest_version(folder / "export"):
        return found
    if is_saved_model(folder / "export"):
        return folder / "export"
    reason = "holds no finished SavedModel" if folder.exists() else "does not exist"
    raise StorageError(
        f"{folder.shown} {reason}. Pass a folder with saved_model.pb, a folder of numbered versions, "
        "or the model_dir of a run that has exported."
    )
