"""The edit loop, and a project of very many files, each beside what it is measured against."""

import os
import random
import time
from collections.abc import Callable
from statistics import median

from benchmarks import stacks
from benchmarks.report import seconds
from benchmarks.sites import Bench, Site, timed
from imgbuild.engine.model import Build
from imgbuild.oci.reference import image_tag
from imgbuild.spec.model import DEFAULT_PLATFORM

_OWN = {"user": "app", "workdir": "/app", "copy": {"../code": "."}}
_RUNS = 5


def edit(bench: Bench, site: Site) -> None:
    code = site.folder / "code"
    code.mkdir()
    (code / "main.py").touch()
    (code / "Dockerfile").write_text(f"FROM {image_tag('edited')}\nCOPY main.py /plain/\n")
    recipe = site.prepare("edited", bench.stack.edited | _OWN)
    site.download(recipe, recipe.stack.wheels)
    site.imgbuild("build", "edited", "--no-probe")

    def after_an_edit(build: Callable[[], object]) -> float:
        def once() -> float:
            (code / "main.py").write_text(f"print({time.time()})\n")
            os.sync()
            began = time.perf_counter()
            build()
            return time.perf_counter() - began

        once()
        return median(once() for _ in range(_RUNS))

    own = after_an_edit(lambda: site.imgbuild("build", "edited", "--no-probe"))
    plain = Build(code, "localhost/benchmark/plain:latest", DEFAULT_PLATFORM, network=False)
    theirs = after_an_edit(lambda: site.engine.build(plain))
    result = f"{seconds(own)}; `FROM` and `COPY` take {seconds(theirs)}"
    bench.report.row("A one-line edit, with `--no-probe`", result, "under 2 s", own < 2)


def files(bench: Bench, site: Site) -> None:
    code, count, chance = site.folder / "code", bench.stack.copied_files, random.Random(0)
    code.mkdir()
    site.prepare("many", stacks.LEAST | _OWN)
    site.imgbuild("build", "many", "--no-probe")
    words = [chance.randbytes(4).hex() for _ in range(2000)]
    for number in range(count):
        (code / str(number // 100)).mkdir(exist_ok=True)
        (code / f"{number // 100}/{number}.py").write_text(" ".join(chance.choices(words, k=200)))
    (code / "Dockerfile").write_text(f"FROM {image_tag('many')}\nCOPY . /plain/\n")
    os.sync()

    tar = timed(["tar", "czf", "code.tar.gz", "code"], site.env, site.folder).seconds
    began = time.perf_counter()
    site.engine.build(Build(code, "localhost/benchmark/plain:latest", DEFAULT_PLATFORM, network=False))
    plain = time.perf_counter() - began
    os.sync()
    own = site.imgbuild("build", "many", "--no-probe").seconds
    image = site.store.get(image_tag("many"))
    assert image
    site.engine.remove(image_tag("many"))
    os.sync()
    began = time.perf_counter()
    site.engine.load(site.store, image, image_tag("many"))
    unpacking = time.perf_counter() - began
    result = (
        f"{seconds(own)}, {own / tar:.1f} times `tar czf` ({seconds(tar)}), "
        f"and loading it again takes {seconds(unpacking)}; `COPY` takes {seconds(plain)}"
    )
    bench.report.row(f"{count:,} copied files", result, "3 times at most", own <= 3 * tar)
