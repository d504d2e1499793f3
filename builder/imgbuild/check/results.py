"""The result of a check, the verdicts that follow from several, and their JSON as a table or as JUnit."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Iterable, Mapping, NamedTuple, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

PASSED, WARNING, FAILED, SKIPPED = "passed", "warning", "failed", "skipped"
IMAGE, HOST = "image", "host"
"""Where a fault has its origin."""
WRONG_NUMBERS = "wrong numbers"
"""The cause, when a GPU's result is not the CPU's."""
NO_DRIVER = "no driver"
"""The cause, when an import could not be finished for want of one."""
_FINDINGS_SHOWN = 5
_OUTPUT_LINES = 8


class Fix(NamedTuple):
    """One step towards a working image; `diagnosis.dockerfile_lines` makes instructions of them."""

    kind: str
    value: str


class Finding(NamedTuple):
    summary: str
    remedy: str
    fixes: tuple[Fix, ...] = ()
    status: str = FAILED
    output: str = ""
    about_cuda: bool = False
    """Whether one of CUDA's own libraries is missing or displaced, which no spec can accept."""
    origin: str = IMAGE
    cause: str = ""


class Check(NamedTuple):
    id: str
    status: str
    summary: str
    remedy: str = ""
    output: str = ""
    fixes: tuple[Fix, ...] = ()
    about_cuda: bool = False
    accepted: str = ""
    """The spec's reason, if it made this failure a warning."""
    involved: tuple[str, ...] = ()
    """The packages in a failed import's traceback, outermost first, then the one that the error names."""
    origin: str = IMAGE
    """HOST for a failure that only lacked time, memory or disk."""
    cause: str = ""
    """What went wrong, without the packages' versions, so that it stays the same while the fault does."""

    def to_json(self) -> dict[str, object]:
        texts = {
            key: printable(getattr(self, key)) for key in ("id", "status", "summary", "remedy", "output")
        }
        # Only a check that the host kept from running has a remedy as well as being skipped.
        origin = {FAILED: self.origin, SKIPPED: HOST if self.remedy else ""}.get(self.status)
        rare = {
            "accepted": printable(self.accepted),
            "involved": list(self.involved),
            "origin": origin,
            "cause": printable(self.cause),
            "apt": [printable(fix.value) for fix in self.fixes if fix.kind == "apt"],
            "packages": [printable(fix.value) for fix in self.fixes if fix.kind == "package"],
        }
        return {**texts, **{key: value for key, value in rare.items() if value}}


GPU_REQUIRED = Check(
    "gpu.required",
    FAILED,
    "--require-gpu was given, and the GPU checks did not run",
    "Run on a host with a free GPU that the stack serves, its driver and the container toolkit; "
    "`imgbuild doctor` checks those.",
    origin=HOST,
)


def printable(text: str) -> str:
    """Strip escape sequences from the image's names and output, before they reach a terminal, JSON or XML."""
    return "".join(char if char == "\n" or char.isprintable() else " " for char in text)


def conclude(check_id: str, findings: Iterable[Finding], healthy: str) -> Check:
    """Make one check from all that was found wrong; `healthy` is its summary if nothing was."""
    found = sorted(dict.fromkeys(findings), key=lambda finding: finding.status != FAILED)
    if not found:
        return Check(check_id, PASSED, healthy)
    shown = found[:_FINDINGS_SHOWN]
    lines = [finding.summary for finding in shown]
    if len(found) > len(shown):
        lines.append(f"and {len(found) - len(shown)} more")
    fixes = tuple(dict.fromkeys(fix for finding in found for fix in finding.fixes))
    # However many findings are shown, the remedy covers them all.
    remedies = [*dict.fromkeys(filter(None, (finding.remedy for finding in found))), *_spec_lines(fixes)]
    return Check(
        check_id,
        found[0].status,
        "\n".join(lines),
        "\n".join(remedies),
        next((finding.output for finding in found if finding.output), ""),
        fixes,
        any(finding.about_cuda for finding in found if finding.status == FAILED),
        origin=HOST if all(finding.origin == HOST for finding in found) else IMAGE,
        cause=next((finding.cause for finding in found if finding.cause), ""),
    )


def _spec_lines(fixes: Sequence[Fix]) -> list[str]:
    packages = sorted(fix.value for fix in fixes if fix.kind == "apt")
    return ["Install these OS packages. In the spec:", f"  apt: [{', '.join(packages)}]"] if packages else []


def is_hosts_fault(check: Mapping[str, Any]) -> bool:
    """Tell whether a check, as JSON, was left out for something that the host can fix."""
    return bool(check["status"] == SKIPPED and check.get("origin") == HOST)


def overall_status(statuses: Sequence[tuple[str, str]]) -> str:
    return FAILED if any(status == FAILED for _, status in statuses) else PASSED


def gpu_status(statuses: Sequence[tuple[str, str]]) -> str:
    """Sum up the gpu tier. It passes only if NVIDIA's driver answered and a kernel computed right."""
    tier = [
        (name, status) for name, status in statuses if name.startswith("gpu.") and name != GPU_REQUIRED.id
    ]
    if overall_status(tier) == FAILED:
        return FAILED
    return PASSED if {("gpu.driver", PASSED), ("gpu.kernel", PASSED)} <= set(tier) else "not-run"


def table(result: Mapping[str, Any], *, brief: bool = False) -> str:
    """With `brief`, list only the checks that call for attention."""
    checks = result["checks"]
    shown = [check for check in checks if not brief or _needs_attention(check)]
    width = max((len(check["id"]) for check in shown), default=0)
    lines = []
    for check in shown:
        first, *rest = check["summary"].split("\n")
        status = check["status"].upper() if check["status"] == FAILED else check["status"]
        lines.append(f"{status:<8} {check['id']:<{width}}  {first}")
        if _needs_attention(check):
            first_line = 0 if check["id"].startswith("service.") else -_OUTPUT_LINES
            rest += [f"| {line}" for line in check["output"].splitlines()[first_line:]]
            rest += [f"Accepted: {check['accepted']}"] if check.get("accepted") else []
            rest += [f"Remedy: {line}" for line in check["remedy"].splitlines()]
        lines += [" " * (width + 11) + line for line in rest]
    counts = Counter(check["status"] for check in checks)
    totals = ", ".join(
        f"{counts[kind]} {kind}" for kind in (FAILED, WARNING, PASSED, SKIPPED) if counts[kind]
    )
    lines += ["", f"Checks {result['status']}: {totals}.", _gpu_line(result)]
    if unproven := [re.sub(r"^import\.", "", it["id"]) for it in checks if it.get("cause") == NO_DRIVER]:
        lines.append(f"Unproven, since they need a driver: {', '.join(unproven)}.")
    return printable("\n".join(lines).lstrip("\n"))


def _needs_attention(check: Mapping[str, Any]) -> bool:
    return check["status"] in (FAILED, WARNING) or is_hosts_fault(check)


def _gpu_line(result: Mapping[str, Any]) -> str:
    if result["gpu"] == "not-run":
        stopped = any(it["id"].startswith("gpu.") and is_hosts_fault(it) for it in result["checks"])
        why = "this host could not run them" if stopped else "no GPU was visible"
        return f"The GPU checks did not run: {why}, so no kernel has been {'proven' if stopped else 'tried'}."
    names = ", ".join(dict.fromkeys(f"{gpu['name']} ({gpu['architecture']})" for gpu in result["gpus"]))
    where = f" on {names}" if names else ""
    driver = f" with driver {result['driver']}" if result["driver"] else ""
    return f"The GPU checks {result['gpu']}{where}{driver}."


def format_junit(result: Mapping[str, Any], name: str) -> str:
    counts = Counter(check["status"] for check in result["checks"])
    totals = {
        "tests": len(result["checks"]),
        "failures": counts[FAILED],
        "errors": 0,
        "skipped": counts[SKIPPED],
    }
    root = Element("testsuites")
    suite = SubElement(
        root, "testsuite", {key: str(count) for key, count in totals.items()}, name=printable(name)
    )
    for check in result["checks"]:
        case = SubElement(suite, "testcase", name=check["id"], classname=check["id"].partition(".")[0])
        text = printable("\n".join(filter(None, (check["summary"], check["remedy"], check["output"]))))
        tag = {FAILED: "failure", SKIPPED: "skipped"}.get(check["status"])
        if tag:
            SubElement(case, tag, message=printable(check["summary"])).text = text
        else:
            SubElement(case, "system-out").text = f"{check['status']}: {text}"
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"
