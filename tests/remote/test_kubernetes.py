"""A real cluster. Its node has no GPU, so the honest result there is "not-run"."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from imgbuild.probe.kubernetes import why_not_pulled, why_unscheduled
from support.cli import ROOT
from support.environments import Result
from support.kubernetes import NODE, running_kubernetes
from support.namespaces import ADDRESS, REGISTRY, eventually

pytestmark = pytest.mark.engine

TO = f"{REGISTRY}/gpu"
ON = ("--on=kubernetes", "--context=prober", "--namespace=gpu-probes")
HASTY = (
    sys.executable,
    "-c",
    "import runpy, imgbuild.probe.kubernetes as it; it._GRACE = 0;"
    "runpy.run_module('imgbuild', run_name='__main__')",
)
"""imgbuild, without its time of grace for an autoscaler or a pull."""


@pytest.fixture(scope="module")
def cluster(shared_cache, tmp_path_factory):
    """The user has the manual's role and no more, in a namespace that enforces the restricted standard."""
    with running_kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.run("kubectl", "create", "namespace", "gpu-probes")
        cluster.run(
            "kubectl", "label", "namespace/gpu-probes", "pod-security.kubernetes.io/enforce=restricted"
        )
        role = re.search(r"```yaml\n(apiVersion: rbac.*?)```", (ROOT / "docs/probes.md").read_text(), re.S)[1]
        kubectl(cluster, "create", "--filename=-", stdin=role)
        kubectl(cluster, "create", "rolebinding", "prober", "--role=imgbuild-probe", "--user=prober")
        yield cluster


def kubectl(cluster, *words, **options):
    return cluster.run("kubectl", "--namespace=gpu-probes", *words, **options).stdout


def publish(cluster, built, *words, **options):
    env = {
        "IMGBUILD_ENGINE": "podman",
        "PATH": os.pathsep.join([cluster.env["PATH"], built.running.env["PATH"]]),
    }
    return cluster.imgbuild("publish", *words, f"--to={TO}", cwd=built.folder, env=env, **options)


@pytest.fixture(scope="module")
def staged(cluster, built):
    return publish(cluster, built, "proven", "--stage").stdout.strip()


def attachments(cluster):
    return {it.parent.name for it in cluster.folder.glob("registry/**/_manifests/revisions/*/*/link")}


@pytest.fixture
def attaches_nothing(cluster, staged):
    before = attachments(cluster)
    assert before
    yield
    assert attachments(cluster) == before
    assert kubectl(cluster, "get", "jobs", "--output=name") == ""


@pytest.fixture
def patch(tmp_path):
    def patch(**container):
        (tmp_path / "patch.yaml").write_text(json.dumps({"containers": [{"name": "probe", **container}]}))
        return f"--patch={tmp_path / 'patch.yaml'}"

    return patch


def running_pod(cluster):
    listing = kubectl(cluster, "get", "pods", "--field-selector=status.phase=Running", "--output=json")
    return next(
        (it for it in json.loads(listing)["items"] if "deletionTimestamp" not in it["metadata"]), None
    )


def test_a_receipt_comes_back_tied_to_the_digest(cluster, staged):
    before = attachments(cluster)
    printed = cluster.imgbuild("probe", staged, *ON, "--json").stdout
    receipt = json.loads(printed)
    assert (receipt["status"], receipt["gpu"], receipt["site"]) == ("passed", "not-run", "kubernetes")
    assert receipt["digest"] == staged.partition("@")[2]
    assert {"load.cudart", "spec.busy"} <= {it["id"] for it in receipt["checks"] if it["status"] == "passed"}
    assert (NODE in printed, "gpu-probes" in printed) == (False, False)
    assert len(attachments(cluster) - before) >= 1
    assert kubectl(cluster, "get", "jobs", "--output=name") == ""


@pytest.mark.extended
def test_a_service_is_probed_there(cluster, built, serving):
    staged = publish(cluster, built, "serving", "--stage").stdout.strip()
    serving(cluster.imgbuild("probe", staged, *ON, "--json").stdout)


def test_publish_probes_there_and_the_gate_still_refuses(cluster, built, staged):
    said = publish(cluster, built, "proven", *ON, status=1).stderr
    assert "proven on kubernetes: checks passed, GPU tier not-run" in said
    assert "no GPU pass on sm_90" in said
    assert not list(cluster.folder.glob("registry/**/tags/proven"))


@pytest.mark.usefixtures("attaches_nothing")
@pytest.mark.parametrize("options", [[], ["--wait=2"]])
def test_no_node_for_one_architecture(cluster, staged, options):
    said = cluster.run(*HASTY, "probe", staged, *ON, "--architecture=A100", *options, status=3).stderr
    assert "no node fits: the image needs a free sm_80 GPU" in said


@pytest.fixture
def label(cluster):
    def label(major):
        return ["kubectl", "label", "--overwrite", f"node/{NODE}", f"nvidia.com/gpu.compute.major={major}"]

    yield label
    cluster.run(*label(9))


def before_kubectl(cluster, folder, cases):
    """Return the variables for a kubectl that first runs those branches of a `case` on its arguments."""
    script = f'#!/bin/sh\nPATH={cluster.env["PATH"]}\ncase "$*" in {cases} esac\nexec kubectl "$@"\n'
    (folder / "kubectl").write_text(script)
    (folder / "kubectl").chmod(0o755)
    return {"PATH": f"{folder}:{cluster.env['PATH']}"}


@pytest.mark.extended
def test_a_pool_at_zero_nodes_is_waited_for_once_its_autoscaler_has_answered(
    cluster, staged, label, tmp_path
):
    """The autoscaler answers as the events are first listed, and the node is there when they next are."""
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "up"}, "reason": "TriggeredScaleUp"}
    event["involvedObject"] = {"kind": "Pod", "namespace": "gpu-probes", "name": "POD"}
    (tmp_path / "event").write_text(json.dumps(event))
    cases = f"""*involvedObject.name=imgbuild-probe-????????????-*)
        pod=$(echo "$*" | sed 's/.*name=//; s/ .*//')
        sed "s/POD/$pod/" {tmp_path}/event | kubectl create -n gpu-probes -f - >&2 ||
        {" ".join(label(8))} >&2 ;;"""
    env = before_kubectl(cluster, tmp_path, cases)
    cluster.run(*HASTY, "probe", staged, *ON, "--architecture=A100", env=env)


@pytest.mark.extended
def test_a_new_nodes_first_pull_may_fail(cluster, staged, label, patch):
    def pod():
        listing = json.loads(kubectl(cluster, "get", "pods", "--output=json"))["items"]
        return next((it for it in listing if "deletionTimestamp" not in it["metadata"]), {"metadata": {}})

    [link] = cluster.folder.glob(f"registry/**/revisions/sha256/{staged.rpartition(':')[2]}/link")
    options = ("--architecture=A100", "--wait=600", patch(imagePullPolicy="Always"))
    command = cluster.command(*HASTY, "probe", staged, *ON, *options)
    with subprocess.Popen(command, env=cluster.environment(), stderr=subprocess.PIPE, text=True) as caller:
        eventually(lambda: why_unscheduled(pod()))
        hidden = link.rename(link.with_name("hidden"))
        try:
            cluster.run(*label(8))
            eventually(lambda: why_not_pulled(pod()) or caller.poll() is not None)
        finally:
            hidden.rename(link)
        said = caller.communicate()[1]
    assert caller.returncode == 0, said


OWN_USERS = """
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: users}
spec:
  matchConstraints: PODS
  reinvocationPolicy: Never
  matchConditions: [{name: unset, expression: '!has(object.spec.securityContext.runAsUser)'}]
  mutations:
    - patchType: JSONPatch
      jsonPatch: {expression: '[JSONPatch{op: "add", path: "/spec/securityContext/runAsUser", value: 50000}]'}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: users}
spec: {policyName: users}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: users}
spec:
  matchConstraints: PODS
  validations:
    - expression: object.spec.securityContext.runAsUser >= 50000
      message: >-
        unable to validate against any security context constraint: provider restricted-v2:
        .containers[0].runAsUser: Invalid value: 1000: must be in the ranges: [50000, 59999]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: users}
spec: {policyName: users, validationActions: [Deny]}
""".replace(
    "PODS", "{resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]}"
)
"""As OpenShift does, it refuses a user outside a range, and gives a pod that names none the range's first."""


@pytest.mark.extended
def test_a_namespace_with_its_own_range_of_users_needs_no_patch(cluster, staged):
    def admitted_as(**context):
        overrides = json.dumps({"spec": {"securityContext": context}})
        trial = (
            "run",
            "it",
            "--image=it",
            "--dry-run=server",
            f"--overrides={overrides}",
            "--namespace=default",
        )
        return kubectl(cluster, *trial, "--output=jsonpath={..runAsUser}", status=None)

    kubectl(cluster, "create", "--filename=-", stdin=OWN_USERS)
    try:
        eventually(lambda: (admitted_as(), admitted_as(runAsUser=1000)) == ("50000", ""))
        receipt = Result(json.loads(cluster.imgbuild("probe", staged, *ON, "--json").stdout))
    finally:
        kubectl(cluster, "delete", "--filename=-", stdin=OWN_USERS)
        eventually(lambda: admitted_as(runAsUser=1000))
    assert receipt["status"] == receipt["spec.busy"]["status"] == "passed"
    receipt.assert_fault("spec.owner", remedy="as another user", status="skipped")


@pytest.mark.extended
@pytest.mark.usefixtures("attaches_nothing")
@pytest.mark.parametrize("ending", ["eviction", "interrupt"])
def test_a_run_that_is_ended(cluster, staged, patch, ending):
    with cluster.start_imgbuild("probe", staged, *ON, patch(env=[{"name": "BUSY", "value": "1"}])) as caller:
        pod = eventually(lambda: running_pod(cluster))
        assert {it["name"] for it in pod["spec"]["volumes"]} == {"tmp", "shm"}, "it must have no token"
        if ending == "eviction":
            name = pod["metadata"]["name"]
            eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
            address = f"/api/v1/namespaces/gpu-probes/pods/{name}/eviction"
            cluster.run("kubectl", "create", f"--raw={address}", "--filename=-", stdin=eviction)
        else:
            os.killpg(caller.pid, signal.SIGINT)
        said = caller.communicate()[1]
    expected = (3, "the pod was evicted") if ending == "eviction" else (130, "Interrupted")
    assert (caller.returncode, expected[1] in said) == (expected[0], True), said


@pytest.mark.extended
@pytest.mark.usefixtures("attaches_nothing")
def test_a_check_that_runs_out_of_time(cluster, staged, patch):
    busy = patch(env=[{"name": "BUSY", "value": "1"}])
    said = cluster.imgbuild("probe", staged, *ON, busy, "--timeout=2", status=3).stderr
    assert "spec.busy ran out of time or memory here" in said


@pytest.mark.extended
@pytest.mark.usefixtures("attaches_nothing")
def test_an_image_that_cannot_be_pulled(cluster, staged):
    """The caller is allowed plain HTTP to this address, and the node is not."""
    env = {"IMGBUILD_INSECURE_REGISTRIES": f"{ADDRESS}:5000"}
    said = cluster.run(*HASTY, "probe", staged.replace("127.0.0.1", ADDRESS), *ON, status=3, env=env).stderr
    assert "the node cannot pull the image" in said


@pytest.mark.extended
@pytest.mark.usefixtures("attaches_nothing")
def test_a_cut_log(cluster, staged, tmp_path):
    env = before_kubectl(cluster, tmp_path, '*" logs "*) set -- "$@" --limit-bytes=900 ;;')
    assert "holds no whole result" in cluster.imgbuild("probe", staged, *ON, env=env, status=3).stderr


@pytest.mark.usefixtures("attaches_nothing")
def test_what_the_user_gets_wrong(cluster, staged, patch):
    said = cluster.imgbuild("probe", staged, *ON, patch(image="other"), status=2).stderr
    assert "changes what runs" in said
    said = cluster.imgbuild("probe", staged, *ON, "--namespace=default", status=3).stderr
    assert "needs the Role in docs/probes.md" in said


@pytest.mark.extended
@pytest.mark.usefixtures("attaches_nothing")
def test_a_pod_that_never_starts_or_is_not_admitted(cluster, staged, patch, tmp_path):
    (tmp_path / "stuck.yaml").write_text("schedulerName: nobody")
    said = cluster.imgbuild(
        "probe", staged, *ON, f"--patch={tmp_path / 'stuck.yaml'}", "--wait=2", status=3
    ).stderr
    assert "the pod's start ran out of time" in said
    root = patch(securityContext={"runAsUser": 0})
    assert "violates PodSecurity" in cluster.imgbuild("probe", staged, *ON, root, "--wait=2", status=3).stderr


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_twenty_at_once_all_come_back(cluster, built):
    names = [f"many{number}" for number in range(20)]
    for name in names:
        built.spec(name)
    built("build", *names)
    done = publish(cluster, built, *names, *ON, "--parallel=20", "--allow-no-gpu", "--json")
    assert [it["name"] for it in json.loads(done.stdout) if not it["staged"]] == names
    assert done.stderr.count("on kubernetes: checks passed") == 20
    assert kubectl(cluster, "get", "jobs", "--output=name") == ""


@pytest.mark.extended
def test_containerd_reads_zstd(cluster, built):
    built.spec("packed", "probes: {own: 'true'}")
    built("build", "packed")
    staged = publish(cluster, built, "packed", "--stage", "--compression=zstd").stdout.strip()
    assert json.loads(cluster.imgbuild("probe", staged, *ON, "--json").stdout)["status"] == "passed"
