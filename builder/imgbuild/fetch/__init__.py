"""Downloads on the host, through the indexes and the network settings that the user already has."""

from imgbuild.fetch.cache import discard, is_cached
from imgbuild.fetch.conda import conda_channel, conda_environment, conda_solve
from imgbuild.fetch.fetching import fetch_file, fetch_files
from imgbuild.fetch.listing import IndexFile, index_for, project_files
from imgbuild.fetch.network import http_client
from imgbuild.fetch.placeholders import placeholder_wheel
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings
from imgbuild.net.credentials import redact

__all__ = [
    "IndexFile",
    "IndexSettings",
    "conda_channel",
    "conda_environment",
    "conda_solve",
    "discard",
    "fetch_file",
    "fetch_files",
    "http_client",
    "index_for",
    "index_settings",
    "is_cached",
    "placeholder_wheel",
    "project_files",
    "redact",
]
