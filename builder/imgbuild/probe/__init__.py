"""Checks an image or a Python environment, and keeps the receipts."""

from imgbuild.probe.doctor import check_environment
from imgbuild.probe.host import HostGpu, host_gpus
from imgbuild.probe.images import audit_image, probe_image
from imgbuild.probe.imgbuild_check.report import junit as format_junit
from imgbuild.probe.imgbuild_check.report import table as format_table
from imgbuild.probe.model import Check, Facts, Findings, Gpu, Receipt, Report, parse_receipt
from imgbuild.probe.options import ProbeOptions
from imgbuild.probe.receipts import receipts_for, reusable_receipt
from imgbuild.probe_program import probe_version, program

__all__ = [
    "Check",
    "Facts",
    "Findings",
    "Gpu",
    "HostGpu",
    "ProbeOptions",
    "Receipt",
    "Report",
    "audit_image",
    "check_environment",
    "format_junit",
    "format_table",
    "host_gpus",
    "parse_receipt",
    "probe_image",
    "probe_version",
    "program",
    "receipts_for",
    "reusable_receipt",
]
