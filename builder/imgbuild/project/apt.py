"""Turns the OS packages of a project's files, which are mostly Ubuntu's, into those of our base."""

import re

from imgbuild.context import Context
from imgbuild.host.platforms import AMD64
from imgbuild.image.apt_names import package_of, read_archive
from imgbuild.image.base import official_base
from imgbuild.project.findings import Findings
from imgbuild.project.installs import add_install
from imgbuild.spec import values
from imgbuild.spec.credentials import masked
from imgbuild.spec.projects.pip_options import Install
from imgbuild.spec.text import Invalid

_SUPPLIED = {
    "the stack supplies": re.compile(
        r"cuda(-.*)?|cudnn.*|(lib)?nvidia-.*|nsight-.*|tensorrt.*|linux-headers-.*"
        r"|(python3?-)?libnv(infer|onnx|parsers|jpeg|jitlink|rtc).*"
        r"|lib(cudnn|nccl|cublas|cufft|cufile|curand|cusolver|cusparse|cutensor|cupti|npp).*"
    ),
    "the image's own Python makes needless": re.compile(
        r"(lib)?python[\d.]*(-(pip|venv|(all-)?dev|distutils|setuptools|wheel|virtualenv|full|minimal|stdlib"
        r"|lib2to3|dbg|apt|(dev-)?is-python3))?|pipx?|virtualenv|.*software-properties.*"
    ),
}
# Debian's modules are for its own Python, and the image's environment does not see them.
_ON_THE_INDEX = {"opencv": "opencv-python-headless", "yaml": "pyyaml", "pil": "pillow", "opengl": "pyopengl"}
_ON_THE_INDEX |= {"sklearn": "scikit-learn", "skimage": "scikit-image"}
_ON_THE_INDEX |= {
    it: it for it in ("numpy", "scipy", "matplotlib", "pandas", "h5py", "requests", "tqdm", "psutil")
}
# Ubuntu's names from which Debian's cannot be worked out.
_IN_DEBIAN = {
    "chromium-browser": "chromium",
    "chromium-chromedriver": "chromium-driver",
    "firefox": "firefox-esr",
    "libjpeg-turbo8": "libjpeg62-turbo",
    "libjpeg8": "libjpeg62-turbo",
    "libjpeg-turbo8-dev": "libjpeg-dev",
    "libjpeg8-dev": "libjpeg-dev",
    "libmysqlclient-dev": "default-libmysqlclient-dev",
    "mysql-client": "default-mysql-client",
    "language-pack-en": "locales",
}


def map_apt(found: Findings, base: str, context: Context) -> None:
    """Replace each name in `apt` by the base's own, without its version, or list it as left out."""
    left: dict[str, list[str]] = {}
    wanted = []
    for name in dict.fromkeys(map(package_of, found.keys.pop("apt", ()))):
        module = re.fullmatch(r"python3?-(?!tk$)(.+)", name)
        if why := next((why for why, pattern in _SUPPLIED.items() if pattern.fullmatch(name)), None):
            left.setdefault(why, []).append(name)
        elif module and module[1] in _ON_THE_INDEX:
            add_install(found, Install(requirements=[_ON_THE_INDEX[module[1]]]), "apt")
        elif module:
            left.setdefault("only the system's Python would see; list it under `packages`", []).append(name)
        else:
            try:
                wanted.append(values.apt_package(name))
            except Invalid:
                left.setdefault("is no plain name", []).append(masked(name))

    known = official_base(base)
    archive = read_archive(known, AMD64.name, wanted, context) if known and wanted else None
    for name in wanted:
        usual = _IN_DEBIAN.get(name, name) if known and known.distro == "debian" else name
        if own := (name if name in archive.names else archive.counterpart(usual)) if archive else usual:
            found.add("apt", own)
        else:
            left.setdefault(f"{base} does not offer", []).append(name)
    found.left += [f"apt: {' '.join(names)}, which {why}" for why, names in left.items()]
