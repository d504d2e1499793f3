"""Rules and version ranges, in words."""

from collections.abc import Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.frameworks.model import Rule


def versions_in_words(specifier: str) -> str:
    """Put a version range into words. `==12.*` is "12", and `>=9.3,<10` is "9.3 or a later 9"."""
    bounds = {each.operator: each.version for each in SpecifierSet(specifier)}
    if "==" in bounds:
        return bounds["=="].removesuffix(".*")
    if ">=" not in bounds:
        return f"older than {bounds['<']}"
    return f"{bounds['>=']} or " + (f"a later {Version(bounds['>=']).major}" if "<" in bounds else "newer")


def needs(rules: Sequence[Rule]) -> str:
    """Say what the rules need of CUDA and cuDNN, if anything."""
    parts = [f"CUDA {versions_in_words(rule.cuda)}" for rule in rules if rule.cuda]
    for rule in rules:
        if rule.cudnn:
            parts.append(
                f"cuDNN {versions_in_words(rule.cudnn)}" + (f" ({rule.why_cudnn})" if rule.why_cudnn else "")
            )
    return f"needs {' and '.join(parts)}" if parts else ""
