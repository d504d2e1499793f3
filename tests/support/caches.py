"""Other caches that start with some of what the run has already fetched or made."""

import os
import shutil
from pathlib import Path

from imgbuild.host.cache import Folder
from imgbuild.image.stacking import note_checked


def share_downloads(cache, target):
    """Start a cache that has no images, and that shares the programs and the indexes' metadata."""
    target.mkdir(parents=True)
    for part in (Folder.TOOLS, Folder.UV, Folder.CONDA_INDEX):
        (cache / part.folder).mkdir(exist_ok=True)
        (target / part.folder).symlink_to(cache / part.folder)
    return target


def copy_cache(cache, target, *, portable=False):
    """What a small image needs. The other tests' gigabytes stay behind.

    A `portable` copy shares nothing, and so has to install the embedded Podman again from its archives.
    """

    def large(folder, names):
        paths = [Path(folder, name) for name in names]
        return [path.name for path in paths if path.is_file() and path.stat().st_size > 100e6]

    def copy(source, path):
        """Blobs never change."""
        is_shared = "/blobs/" in source and os.stat(source).st_dev == os.stat(os.path.dirname(path)).st_dev
        (os.link if is_shared else shutil.copy2)(source, path)

    if not portable:
        share_downloads(cache, target)
    for part in ("oci", "scans", *["tools/podman"] * portable):
        shutil.copytree(cache / part, target / part, symlinks=True, ignore=large, copy_function=copy)
    return target


def copy_stages(store, target):
    """Give another store the bootstrapped bases and the os stages that it lacks."""
    for tag in store.tags().keys() - target.tags().keys():
        if tag.startswith(("base/bootstrap/", "stage/os/")) and (image := store.get(tag)):
            for blob in image.blobs:
                target.put(blob.media_type, [store.read(blob)])
            target.tag(tag, target.put_config(store.read(image.config), image.layers))
            note_checked(target, image)
