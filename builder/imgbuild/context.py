"""What the steps of one command share. Each part is made once, when it is first asked for."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from imgbuild.engine.discovery import existing_engine, find_engine
from imgbuild.engine.embedded import is_set_up
from imgbuild.engine.model import Engine
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings
from imgbuild.host import progress
from imgbuild.host.settings import Settings, read_settings
from imgbuild.migrations import migrate_cache
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.store import Store


@dataclass
class Context:
    engine_name: str | None = None
    offline: bool = False
    found_engine: Engine | None = None
    """The engine, if it was given or has been looked for."""
    find: Callable[[], Engine | None] | None = None
    """A caller's own way to find it."""
    _has_looked: bool = False

    @classmethod
    def of(cls, engine: "Engine | Context", *, offline: bool = False) -> "Context":
        """For the public functions, to which a program passes an engine and a command its context."""
        return engine if isinstance(engine, Context) else cls(offline=offline, found_engine=engine)

    @cached_property
    def settings(self) -> Settings:
        return read_settings()

    @cached_property
    def indexes(self) -> IndexSettings:
        return index_settings(offline=self.offline)

    @cached_property
    def store(self) -> Store:
        store = Store()
        migrate_cache(store)
        return store

    def repository(self, reference: Reference, *, push: bool = False) -> Repository:
        """Open a registry's repository, which the caller closes."""
        store = None
        with suppress(SurroundingsError, OSError):  # A reader needs no cache that it can write to.
            store = self.store
        return Repository(reference, push=push, store=store, insecure=self.settings.insecure_hosts)

    @property
    def engine(self) -> Engine:
        """The engine. If there is none, the embedded Podman is installed."""
        if self.found_engine is None:
            given = self.find() if self.find else None
            self.found_engine = given or find_engine(self.engine_name, offline=self.offline)
        return self.found_engine

    def engine_if_present(self) -> Engine | None:
        """Return the engine, unless none works or one would have to be installed."""
        try:
            if not self.found_engine and (not self._has_looked or is_set_up()):
                self.found_engine = (
                    self.find() if self.find else existing_engine(self.engine_name, offline=self.offline)
                )
        except SurroundingsError as error:
            if not self._has_looked:
                progress.warn(error.message)
        self._has_looked = True
        return self.found_engine
