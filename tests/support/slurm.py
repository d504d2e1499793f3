"""A real Slurm of one node, with Apptainer. Its one GPU is only a line in its settings."""

import os
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import replace

from imgbuild.fetch.conda import conda_environment
from support.debian import debian_packages
from support.namespaces import ADDRESS, call, daemon, eventually, isolated, succeeds, write

_PACKAGES = [
    "slurmctld",
    "slurmd",
    "slurm-client",
    "slurm-wlm-basic-plugins",
    "munge",
    "libmunge2",
    "libhwloc15",
]


@contextmanager
def running_slurm(folder):
    root = debian_packages([*_PACKAGES, "libnuma1", "libudev1"])
    apptainer = conda_environment("apptainer", ["apptainer", "squashfs-tools"])
    env = {
        "PATH": os.pathsep.join([str(apptainer / "bin"), "/usr/sbin", os.environ["PATH"]]),
        "SLURM_CONF": str(folder / "slurm.conf"),
        "APPTAINER_CACHEDIR": str(folder / "apptainer"),
        "APPTAINER_USERNS": "1",
    }
    with isolated(folder, "slurm", env, root) as cluster:
        yield replace(cluster, enters=["--net", "--mount", "--pid"])


def serve(folder, busybox, root):
    for program in list(root.glob("usr/sbin/*-wlm")):
        if not (plain := program.with_name(program.name.removesuffix("-wlm"))).exists():
            plain.symlink_to(program.name)
    # Slurm's programs look for one another under /usr.
    call("mount", "-t", "overlay", "none", f"-olowerdir={root}/usr:/usr", "/usr")
    write("/run/munge/key", os.urandom(32).hex()).chmod(0o600)
    daemon("munged", "--foreground", "--force", "--key-file=/run/munge/key", "--seed-file=/run/munge/seed")
    host = socket.gethostname().partition(".")[0]
    settings = f"""
        ClusterName=test
        SlurmctldHost={host}({ADDRESS})
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        MailProg=/bin/true
        GresTypes=gpu
        NodeName={host} NodeAddr={ADDRESS} Gres=gpu:h100:1 Features=sm_90
        PartitionName=gpu Nodes=ALL Default=YES
    """
    write("slurm.conf", settings)
    write("gres.conf", "Name=gpu Type=h100 File=/dev/zero\n")
    eventually(lambda: succeeds("munge", "--no-input"))
    daemon("slurmctld", "-D")
    daemon("slurmd", "-D")
    eventually(lambda: subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout == b"idle\n", 60)
