"""The base image: what it offers, and getting it into the cache."""

from imgbuild.base.mirrors import AptMirror, apt_mirror, apt_proxy_config
from imgbuild.base.source import SOURCE_LABEL, base_image, resolve_base

__all__ = ["SOURCE_LABEL", "AptMirror", "apt_mirror", "apt_proxy_config", "base_image", "resolve_base"]
