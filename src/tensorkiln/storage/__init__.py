"""Paths and URIs, and the one protocol by which anything is published."""

from tensorkiln.storage.content import Content, Files
from tensorkiln.storage.failures import MissingError
from tensorkiln.storage.folder import Folder
from tensorkiln.storage.inputs import InputFile, Paths, find_files, is_paths
from tensorkiln.storage.saved_models import find_saved_model, is_saved_model, newest_version, versions
from tensorkiln.storage.scratch import scratch_folder

__all__ = [
    "Content",
    "Files",
    "Folder",
    "InputFile",
    "MissingError",
    "Paths",
    "find_files",
    "find_saved_model",
    "is_paths",
    "is_saved_model",
    "newest_version",
    "scratch_folder",
    "versions",
]
