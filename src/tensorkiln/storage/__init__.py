"""Paths and URIs, and the one protocol by which anything is published."""

from tensorkiln.storage.content import Content, Files
from tensorkiln.storage.draft import SUCCESS, Draft, Part, drafting
from tensorkiln.storage.failures import MissingError
from tensorkiln.storage.folder import Folder
from tensorkiln.storage.inputs import InputFile, Paths, find_files, is_hidden, is_paths
from tensorkiln.storage.output import OutputFile
from tensorkiln.storage.saved_models import (
    find_saved_model,
    is_saved_model,
    newest_version,
    read_saved_model,
    stamp_of,
    versions,
)
from tensorkiln.storage.scratch import scratch_folder

__all__ = [
    "SUCCESS",
    "Content",
    "Draft",
    "Files",
    "Folder",
    "InputFile",
    "MissingError",
    "OutputFile",
    "Part",
    "Paths",
    "drafting",
    "find_files",
    "find_saved_model",
    "is_hidden",
    "is_paths",
    "is_saved_model",
    "newest_version",
    "read_saved_model",
    "scratch_folder",
    "stamp_of",
    "versions",
]
