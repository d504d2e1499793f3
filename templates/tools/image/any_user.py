"""Lets Python work under any user ID, and on a read-only root. Every Python of the image starts with this.

Root on a writable root needs none of it. It imports nothing more until it has work to do.
"""

from __future__ import annotations

import os
import pwd
import sys

VENV = "/opt/venv"
USERS_PREFIX = "/opt/user-packages"
MOST_LINKS = 5000


def start() -> None:
    try:
        is_unknown = name_the_user()
        home = writable_home()
        if is_unknown and home:
            lend_an_account(home)
        if sys.prefix == VENV and not os.access(f"{VENV}/lib/python/site-packages", os.W_OK):
            add_own_packages(home)
    except OSError:
        pass  # A program that needs no home must start even on a full disk.


def name_the_user() -> bool:
    """getpass, which torch calls to name its caches, fails for an ID that has no account."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", f"user{os.getuid()}")
        return True
    return False


def lend_an_account(home: str) -> None:
    """Java and ssh ask the system for the user's name and home, whatever the variables say."""
    wrapper = f"/usr/lib/{os.uname().machine}-linux-gnu/libnss_wrapper.so"
    if not os.path.exists(wrapper) or {":", "\n"} & set(home):
        return
    uid, accounts = os.getuid(), f"{home}/.imgbuild/passwd-{os.getuid()}"
    os.makedirs(os.path.dirname(accounts), exist_ok=True)
    with open("/etc/passwd") as known, open(f"{accounts}.{os.getpid()}", "w") as new:
        new.write(f"user{uid}:x:{uid}:{os.getgid()}::{home}:/bin/sh\n{known.read()}")
    os.replace(new.name, accounts)
    preloaded = " ".join(filter(None, [os.environ.get("LD_PRELOAD"), wrapper]))
    os.environ.update(LD_PRELOAD=preloaded, NSS_WRAPPER_PASSWD=accounts, NSS_WRAPPER_GROUP="/etc/group")


def writable_home() -> str | None:
    """Replace a home that cannot be written to by a temporary one, which shows the same files."""
    old = os.path.expanduser("~")
    if old != "~" and os.access(old, os.W_OK):
        return old
    places = (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/dev/shm")
    place = next((it for it in places if os.access(it, os.W_OK)), None)
    if place is None:
        return None
    if place == "/dev/shm":
        os.environ["TMPDIR"] = place
    home = f"{place}/home-{os.getuid()}"
    if not is_private(home):
        import tempfile

        new = tempfile.mkdtemp(prefix="home-", dir=place)
        mirror(old, new)
        try:
            os.rename(new, home)
        except OSError:
            # Another process of this user was first. Or /tmp is shared, and somebody else has taken the name.
            home = home if is_private(home) else new
    os.environ["HOME"] = home
    return home


def is_private(folder: str) -> bool:
    found = os.lstat(folder) if os.path.lexists(folder) else None
    return found is not None and found.st_uid == os.getuid() and found.st_mode & 0o170077 == 0o040000


def mirror(old: str, new: str) -> None:
    """Link to each file, such as a model or a mounted key. Folders that are read-only are made anew."""
    waiting, count = [(old, new)], 0
    for source, target in waiting:
        for name in os.listdir(source) if os.path.isdir(source) and os.access(source, os.R_OK) else ():
            path, link = os.path.join(source, name), os.path.join(target, name)
            # Engines give / as the home of an unknown user.
            if source == "/" and not name.startswith("."):
                continue
            count += 1
            if os.path.isdir(path) and not (
                os.path.islink(path) or os.access(path, os.W_OK) or count > MOST_LINKS
            ):
                os.mkdir(link)
                waiting.append((path, link))
            else:
                os.symlink(path, link)


def add_own_packages(home: str | None) -> None:
    """Give a user who cannot change the venv a prefix that comes before it, and that pip fills.

    It is not ~/.local, since under Apptainer that holds the packages of the host.
    """
    prefixes = [USERS_PREFIX]
    if (
        home
        and not os.access(USERS_PREFIX, os.W_OK)
        and (is_installing() or os.path.isdir(f"{home}/.imgbuild"))
    ):
        import zlib

        with open("/opt/imgbuild/lock.json", "rb") as lock:
            prefixes.append(f"{home}/.imgbuild/{zlib.crc32(lock.read()):08x}")
    if is_installing():
        # To pip the venv is then outside the environment: it counts its packages, and removes none of them.
        sys.prefix = sys.exec_prefix = prefixes[-1]
        sys.argv[:] = [word for word in sys.argv if word != "--user"]
        os.makedirs(sys.prefix, exist_ok=True)
        for name in ("pip.conf", "pyvenv.cfg"):
            if not os.path.lexists(f"{sys.prefix}/{name}"):
                os.symlink(f"{VENV}/{name}", f"{sys.prefix}/{name}")
    for prefix in prefixes:
        folder = "{}/lib/python{}.{}/site-packages".format(prefix, *sys.version_info)
        if os.path.isdir(folder) and folder not in sys.path:
            import site

            sys.path.insert(next(n for n, it in enumerate(sys.path) if it.startswith(VENV)), folder)
            site.addsitedir(folder)


def is_installing() -> bool:
    if not {"install", "uninstall"} & set(sys.argv):
        return False
    with open("/proc/self/cmdline", "rb") as stream:
        words = stream.read().split(b"\0")
    return any(os.path.basename(word).rstrip(b"0123456789.") in (b"pip", b"-mpip") for word in words[1:5])
