"""NCCL's need of the verbs library, and a host's adapters. tests/build/test_in_use.py has Debian's own."""

import resource

import pytest

from imgbuild.check import verbs
from imgbuild.context import Context
from imgbuild.probe.host import host_checks
from support.environments import shared_object
from support.wheels import make_wheel


@pytest.mark.parametrize("offered", ["IBVERBS_1.0", "IBVERBS_1.1"])
def test_the_versions_that_nccl_asks_for_are_read_from_it(empty, tmp_path, offered):
    nccl = shared_object(
        tmp_path / "libnccl.so.2", 'const char *v[] = {"IBVERBS_1.1", "IBVERBS_1.8", "IBVERBS_1.99"};'
    )
    files = {"nvidia/nccl/lib/libnccl.so.2": nccl.read_bytes()}
    empty.install(make_wheel(tmp_path, "nvidia-nccl-cu12", files=files))
    (tmp_path / "script").write_text(f"{offered} {{ global: *; }};")
    library = shared_object(
        tmp_path / "lib/libibverbs.so.1", "int f;", f"-Wl,--version-script={tmp_path}/script"
    )
    summary = empty.check("load.verbs", options=empty.lock(), LD_LIBRARY_PATH=library.parent)["load.verbs"][
        "summary"
    ]
    assert ("asks for IBVERBS_1.1," in summary) == (offered != "IBVERBS_1.1")
    assert "asks for IBVERBS_1.8," in summary and "1.99" not in summary and "no providers" in summary


def test_an_adapter_that_cannot_be_used_is_reported_with_the_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(verbs, "ADAPTERS", str(tmp_path / "sys"))
    monkeypatch.setattr(verbs, "DEVICES", str(tmp_path))

    def said(limit):
        monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
        return [it for it in host_checks(Context()) if it.id == "host.verbs"]

    assert said(-1) == []
    (tmp_path / "sys/uverbs0").mkdir(parents=True)
    [closed] = said(-1)
    assert (closed.status, "uverbs0 cannot be opened" in closed.summary) == ("warning", True)
    assert "--device /dev/infiniband --ulimit memlock=-1" in closed.remedy
    (tmp_path / "uverbs0").touch()
    assert "may lock only 64 kB" in said(65536)[0].summary
    assert said(-1)[0].status == "passed"
