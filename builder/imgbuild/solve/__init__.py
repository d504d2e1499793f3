"""From a spec to a lock that works, or to the reason why there is none."""

from imgbuild.binaries.check import check_binaries
from imgbuild.binaries.scan import Scanner, is_scanned
from imgbuild.nvidia.gpus import ARCHITECTURES, describe_gpus, gpu_architecture, runs_on
from imgbuild.solve.explain.tables import REFERENCE_TABLES
from imgbuild.solve.locks.kept_pins import Upgrade
from imgbuild.solve.locks.status import Status, lock_status
from imgbuild.solve.locks.update import Outcome, ensure_lock, update_lock, update_locks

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
