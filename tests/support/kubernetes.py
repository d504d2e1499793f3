"""A real Kubernetes of one node, which claims GPUs of sm_90 and has none."""

import hashlib
import json
import os
import tarfile
from contextlib import contextmanager
from pathlib import Path

import trustme

from imgbuild.fetch.conda import conda_environment
from support.debian import debian_packages
from support.namespaces import ADDRESS, call, daemon, eventually, isolated, succeeds, write

SERVER = "https://127.0.0.1:6443"
NODE = "secret-node"
GPUS = 4
_KERNEL = {
    # The kubelet would set these for the whole host, unless it finds them so.
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


@contextmanager
def running_kubernetes(folder):
    """The context `admin` may do anything, and `prober` nothing until it is given a role."""
    parts = [f"kubernetes-{part}" for part in ("server", "node", "client")]
    tools = conda_environment("kubernetes", [*parts, "etcd", "runc"])
    root = debian_packages(["containerd", "containernetworking-plugins"], "bookworm")
    path = os.pathsep.join([str(tools / "bin"), str(root / "usr/bin"), os.environ["PATH"]])
    with isolated(
        folder, "kubernetes", {"PATH": path, "KUBECONFIG": str(folder / "kubeconfig")}, root
    ) as cluster:
        yield cluster


def serve(folder, busybox, root):
    for name, value in _KERNEL.items():
        call("mount", "--bind", write(f"sys/{name}", f"{value}\n"), f"/proc/sys/{name}")
    users = ("admin", "prober")
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": SERVER, "insecure-skip-tls-verify": True}}],
        "users": [{"name": name, "user": {"token": name}} for name in users],
        "contexts": [{"name": name, "context": {"cluster": "test", "user": name}} for name in users],
        "current-context": "admin",
    }
    client = f"--kubeconfig={write('kubeconfig', {'apiVersion': 'v1', 'kind': 'Config', **kubeconfig})}"
    key = write("accounts.key", trustme.CA().private_key_pem.bytes().decode())
    write("tokens.csv", "admin,admin,1,system:masters\nprober,prober,2\n")
    daemon("etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync")
    daemon(
        "kube-apiserver",
        *("--etcd-servers=http://127.0.0.1:2379", "--cert-dir=certificates", "--bind-address=127.0.0.1"),
        *(f"--advertise-address={ADDRESS}", "--service-cluster-ip-range=203.0.113.0/24"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer=test"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        "--kubelet-preferred-address-types=InternalIP",
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    )
    _start_containerd(folder, busybox, root)
    eventually(lambda: succeeds("kubectl", "get", "--raw=/readyz"))
    alone = (client, "--leader-elect=false", "--secure-port=0")
    daemon(
        "kube-controller-manager", *alone, "--controllers=job,garbagecollector,serviceaccount,nodelifecycle"
    )
    daemon("kube-scheduler", *alone)
    _start_kubelet(folder, client)
    eventually(lambda: succeeds("kubectl", "wait", "--for=condition=Ready", f"node/{NODE}", "--timeout=5s"))
    capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(GPUS)}}})
    call("kubectl", "patch", "node", NODE, "--subresource=status", "--type=merge", f"--patch={capacity}")
    allocated = f"--for=jsonpath={{.status.allocatable.nvidia\\.com/gpu}}={GPUS}"
    call("kubectl", "wait", allocated, f"node/{NODE}", "--timeout=60s")


def _start_containerd(folder, busybox, root):
    network = {"type": "host-local", "dataDir": "/run/cni", "subnet": "198.51.100.0/24"}
    bridge = {"type": "bridge", "bridge": "pods", "ipam": network}
    write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
    settings = f"""
        version = 2
        root = "{folder}/containerd"
        plugins."io.containerd.internal.v1.opt".path = "{folder}/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/sandbox:1"
        restrict_oom_score_adj = true
        disable_hugetlb_controller = true
        cni = {{bin_dir = "{root}/usr/lib/cni", conf_dir = "{folder}/cni"}}
    """
    daemon("containerd", "--config", write("containerd.toml", settings))
    with tarfile.open("layer.tar", "w") as layer:
        layer.add(busybox, "sleep")
    rootfs = {
        "type": "layers",
        "diff_ids": [f"sha256:{hashlib.sha256(Path('layer.tar').read_bytes()).hexdigest()}"],
    }
    write(
        "config.json",
        {"architecture": "amd64", "os": "linux", "config": {"Cmd": ["/sleep", "1d"]}, "rootfs": rootfs},
    )
    write(
        "manifest.json",
        [{"Config": "config.json", "RepoTags": ["localhost/sandbox:1"], "Layers": ["layer.tar"]}],
    )
    with tarfile.open("sandbox.tar", "w") as image:
        for name in ("manifest.json", "config.json", "layer.tar"):
            image.add(name)
    eventually(lambda: succeeds("ctr", "--namespace=k8s.io", "images", "import", "sandbox.tar"))


def _start_kubelet(folder, client):
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "nodeStatusUpdateFrequency": "1s",
        # It must leave the host's cgroups, firewall and disk alone.
        **dict.fromkeys(("cgroupsPerQOS", "makeIPTablesUtilChains", "localStorageCapacityIsolation"), False),
        **dict.fromkeys(("failSwapOn", "failCgroupV1"), False),
        "enforceNodeAllocatable": [],
        "evictionHard": {},
        "imageGCHighThresholdPercent": 100,
    }
    labels = ("gpu.compute.major=9", "gpu.compute.minor=0", "cuda.driver-version.major=550")
    daemon(
        "kubelet",
        *(f"--config={write('kubelet.json', settings)}", client, f"--root-dir={folder}/kubelet"),
        *("--cert-dir=kubelet-certificates", f"--node-ip={ADDRESS}", f"--hostname-override={NODE}"),
        f"--node-labels={','.join(f'nvidia.com/{label}' for label in labels)}",
    )
