"""A result as a table for people, and as JUnit XML. Both take the result's JSON."""

from __future__ import annotations

from collections import Counter
from typing import Any, Mapping

from .results import FAILED, PASSED, SKIPPED, WARNING, is_hosts_fault, printable

_OUTPUT_LINES = 8


def table(result: Mapping[str, Any]) -> str:
    checks = result["checks"]
    width = max(len(check["id"]) for check in checks)
    lines = []
    for check in checks:
        first, *rest = check["summary"].split("\n")
        status = check["status"].upper() if check["status"] == FAILED else check["status"]
        lines.append(f"{status:<8} {check['id']:<{width}}  {first}")
        if check["status"] in (FAILED, WARNING) or is_hosts_fault(check):
            rest += [f"| {line}" for line in check["output"].splitlines()[-_OUTPUT_LINES:]]
            rest += [f"Accepted: {check['accepted']}"] if check.get("accepted") else []
            rest += [f"Remedy: {line}" for line in check["remedy"].splitlines()]
        lines += [" " * (width + 11) + line for line in rest]
    counts = Counter(check["status"] for check in checks)
    totals = ", ".join(
        f"{counts[kind]} {kind}" for kind in (FAILED, WARNING, PASSED, SKIPPED) if counts[kind]
    )
    lines += ["", f"Checks {result['status']}: {totals}.", _gpu_line(result)]
    return printable("\n".join(lines))


def _gpu_line(result: Mapping[str, Any]) -> str:
    if result["gpu"] == "not-run":
        stopped = any(it["id"].startswith("gpu.") and is_hosts_fault(it) for it in result["checks"])
        why = "this host could not run them" if stopped else "no GPU was visible"
        return f"The GPU checks did not run: {why}, so no kernel has been {'proven' if stopped else 'tried'}."
    names = ", ".join(dict.fromkeys(f"{gpu['name']} ({gpu['architecture']})" for gpu in result["gpus"]))
    where = f" on {names}" if names else ""
    driver = f" with driver {result['driver']}" if result["driver"] else ""
    return f"The GPU checks {result['gpu']}{where}{driver}."


def junit(result: Mapping[str, Any], name: str) -> str:
    from xml.etree.ElementTree import Element, SubElement, tostring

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
