"""imgbuild's own environment variables. Code that has a `Context` takes them from there."""

import os
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Settings:
    """Each field is IMGBUILD_ and its name, as typed. Whoever uses a value checks it."""

    cache: str = ""
    engine: str = ""
    base_source: str = ""
    base_mirror: str = ""
    apt_mirror: str = ""
    apt_security_mirror: str = ""
    conda_channel: str = ""
    repository: str = ""
    insecure_registries: str = ""
    gpus: str = ""

    @property
    def insecure_hosts(self) -> tuple[str, ...]:
        return tuple(self.insecure_registries.replace(",", " ").split())


def read_settings() -> Settings:
    return Settings(*(os.environ.get(f"IMGBUILD_{field.name.upper()}", "") for field in fields(Settings)))
