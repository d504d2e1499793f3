"""Reading, writing and comparing locks."""

from imgbuild.lock.diff import Change, base_change, file_change, files_by_name, lock_changes
from imgbuild.lock.model import Lock, Stack
from imgbuild.lock.text import dump_lock, read_lock, write_lock

__all__ = [
    "Change",
    "Lock",
    "Stack",
    "base_change",
    "dump_lock",
    "file_change",
    "files_by_name",
    "lock_changes",
    "read_lock",
    "write_lock",
]
