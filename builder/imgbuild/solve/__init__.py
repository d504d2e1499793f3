"""From a spec to a lock that works, or to the reason why there is none."""

from imgbuild.solve.binaries import check_binaries
from imgbuild.solve.gpus import ARCHITECTURES, describe_gpus, gpu_architecture, runs_on
from imgbuild.solve.locking import Outcome, ensure_lock, update_lock, update_locks
from imgbuild.solve.reference import REFERENCE_TABLES
from imgbuild.solve.scan import Scanner, is_scanned
from imgbuild.solve.start import Upgrade
from imgbuild.solve.status import Status, lock_status

__all__ = [
    "ARCHITECTURES",
    "REFERENCE_TABLES",
    "Outcome",
    "Scanner",
    "Status",
    "Upgrade",
    "check_binaries",
    "describe_gpus",
    "ensure_lock",
    "gpu_architecture",
    "is_scanned",
    "lock_status",
    "runs_on",
    "update_lock",
    "update_locks",
]
