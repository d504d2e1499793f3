from imgbuild.engine.podman import Rootfs

__all__ = ["Rootfs"]
