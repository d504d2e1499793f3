"""Generated patterns and trees, against a real Docker build. IMGBUILD_TEST_SEEDS=0-5000 tries more."""

import os
import random
import subprocess

import pytest

from imgbuild.spec.text import Invalid
from imgbuild.spec.walking import checked_copy, walk
from support.sources import write_tree

pytestmark = pytest.mark.engine

FOLDERS = ["a", "b", "ab", "a.d", "é", "x y"]
FILES = ["c", "cc", ".env", "c.env", "k.pem", "C1", "[c]", "c+", "#c", "!c", "c*", "{c}", "^c", "c|d", "c\nd"]
WILD = ["*", "*", "**", "**", "?", "??", "a*", "*c", "*.*", "**.env", "**.pem", "**c", "a**", "a**c", "***"]
ODD = [
    *(
        "[a-c]",
        "[^a]",
        "[!a]",
        "[[]c]",
        "[[:alpha:]]",
        "[a/]c",
        "[*]",
        "\\[c]",
        "c\\*",
        "\\#c",
        "\\!c",
        "C\\d",
    ),
    *(
        ".",
        "..",
        "",
        "c{2}*",
        "*{c}",
        "*.{env,pem}",
        "c{,2}*",
        "a|c*",
        "^*",
        "(*",
        "*+",
        "c$",
        "**.?nv",
        " c",
    ),
]


def make_case(chance):
    """Return files and a .dockerignore. Most patterns are a path of the tree, with parts made wild."""
    paths = [[*chance.choices(FOLDERS, k=chance.randrange(4)), chance.choice(FILES)] for _ in range(25)]
    lines = []
    for _ in range(chance.randint(1, 6)):
        path = chance.choice(paths[:6])
        kinds = ([[part], WILD, ODD] for part in path[: chance.randint(1, len(path))])
        parts = [chance.choice(chance.choices(it, [12, 7, 1])[0]) for it in kinds]
        start = chance.choice(["", "", "", "!", "!", "! "]) + chance.choice(
            [*[""] * 6, "/", "./", "**/", "//"]
        )
        lines.append(start + "/".join(parts) + chance.choice([*[""] * 8, "/", "/**", "/*", " ", "\r"]))
    return ["/".join(it) for it in paths], "\n".join(lines)


def is_same(kept, folder):
    """Where Docker's listing and its reading disagree, it sends a file empty. We leave that out."""
    theirs = set(folder.rglob("*"))
    emptied = {it for it in theirs if it.is_file() and not it.stat().st_size}
    above = {parent for it in emptied for parent in it.parents}
    return theirs - emptied - above == {folder / name for name in kept} - above


def test_docker_copies_the_same(docker_containerd, tmp_path):
    def docker_copies(sources):
        """Each case is a named context, with its own .dockerignore, so that one build serves many."""
        contexts = [f"--build-context=case{seed}={tmp_path}/in/{seed}" for seed in sources]
        steps = [f'COPY --link --from=case{seed} ["{it}", "/{seed}/"]' for seed, it in sources.items()]
        done = subprocess.run(
            ["docker", "buildx", "build", "--quiet", *contexts, f"--output={tmp_path}/out", "-"],
            input="\n".join(["FROM scratch", *steps]).encode(),
            env=os.environ | docker_containerd.env,
            capture_output=True,
        )
        return done.stderr.decode() if done.returncode else True

    sources, kept, patterns = {}, {}, {}
    for seed in range(*map(int, os.environ.get("IMGBUILD_TEST_SEEDS", "0-40").split("-"))):
        files, patterns[seed] = make_case(random.Random(seed))
        first = files[0].partition("/")[0]
        source = first if first in FOLDERS and seed % 3 == 0 else "."
        ignore = {".dockerignore": patterns[seed] + "\n"}
        folder = write_tree(tmp_path / f"in/{seed}", dict.fromkeys(files, "x") | ignore)
        try:
            tree = checked_copy(source, "/", folder, None).source
        except Invalid:
            if docker_copies({seed: source}) is True:
                out = tmp_path / f"out/{seed}"
                assert any(out.glob("*")), patterns[seed]
                assert is_same([], out), patterns[seed]
        else:
            sources[seed], kept[seed] = source, sorted(name for name, _ in walk(tree, judge=False))
    seeds = list(sources)
    for start in range(0, len(seeds), 20):
        assert docker_copies({seed: sources[seed] for seed in seeds[start : start + 20]}) is True
    differing = [seed for seed in seeds if not is_same(kept[seed], tmp_path / f"out/{seed}")]
    assert {seed: patterns[seed] for seed in differing} == {}
    assert len(seeds) > len(patterns) * 0.8
