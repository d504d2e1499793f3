"""HTTP for downloads and registries alike: trust, proxies, retries, and keeping passwords out of messages."""
