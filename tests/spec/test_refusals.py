import json

import pytest

from imgbuild.errors import BadInput
from imgbuild.spec import limits


def test_every_fault_is_reported_at_once_with_its_line(refusal, write):
    write("parent.yaml", "cuda: twelve\n")
    write("needs.txt", "numpy\ntorch=2.3.1\n")
    message = refusal(
        "extends: parent\npakages: [a]\nuser: a\nuser: b\nenv:\n  PATH: /bin\n"
        "apt:\n  - git\n  - a;b\nrequirements: needs.txt\ncopy: {absent: /x}\n"
    )
    places = [line.split(": ")[0] for line in message.splitlines() if line.startswith("images/")]
    own = [f"images/app.yaml:{line}" for line in (2, 4, 6, 9, 11)]
    assert places == [*own, "images/needs.txt:2", "images/parent.yaml:1"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("pakages: [a]", 2, "Did you mean `packages`?"),
        ("as_of: last week", 2, "YEAR-MONTH-DAY"),
        ("as_of: 2024-02-30", 2, "is not a day"),
        ("imports: [app/server.py]", 2, "not a module's name"),
        ("constraints: ['jax[cuda12]<1']", 2, "names an extra"),
        ("overrides: [numpy=1]", 2, "Did you mean numpy==1?"),
        ("accept: {gpu.kernel: slow}", 2, "cannot be accepted"),
        ("accept: {load.cudnn: fine}", 2, "cannot be accepted"),
        ("accept: {import.foo: ' '}", 2, "no reason"),
        ("from: x", 2, "Did you mean `extends`?"),
        ("name: x", 2, "the name of its file"),
        ("cuda: 12.4", 2, "duplicate key 'cuda', first on line 1"),
        ("CUDA: 12.4", 2, "duplicate key 'CUDA', first on line 1"),
        ("env:\n  A: 1\n  A: 2", 4, "duplicate key 'A'"),
        ("apt:\n\t- git", 3, "indented with a tab"),
        ("env:\n\xa0\xa0user: app", 3, "no-break space"),
        ("user:\xa0app", 2, "no-break space"),
        ("apt:\n  -\xa0git", 3, "no-break space"),
        ("user: app\r\r\n", 2, "two carriage returns"),
        ("user: app\n\x1a", 3, "control character U+001A"),
        ("<<<<<<< HEAD", 2, "merge marker"),
        ("```", 2, "code fence"),
        ("---\nuser: a", 3, "second YAML document"),
        ("apt: [git\n", 2, "not valid YAML"),
        ("user:app\napt: git", 2, "space after each colon"),
        ("packages: [jax[cuda12]]", 2, "single quotes"),
        ("env:\n  A: {{x}}", 3, "single quotes"),
        ("env: {A: é, DEVICES: 0,1}", 2, "has no value"),
        ("env: {A:b}", 2, "has no value"),
        ("env: [A=1, A=2]", 2, "expected a map"),
        ("run:\n  - ! grep x /etc/passwd", 3, "as a tag"),
        ("run:\n  - echo note: done", 3, "reads this as a map"),
        ("user: !!python/name:os.system", 2, "as a tag"),
        ("apt: *nothing", 2, "no complete anchor"),
        ("apt: &loop [*loop]", 2, "no complete anchor"),
        ("python: 3.11.7", 2, "such as 3.11"),
        ("python: 3,11", 2, "such as 3.11"),
        ("flavor: devl", 2, "Did you mean devel?"),
        ("platforms: windows/amd64", 2, "linux/amd64 or linux/arm64"),
        ("extends: debian:12", 2, "goes in `base`"),
        ("template: absent.j2", 2, "no file 'absent.j2'"),
        ("env: {PATH: /bin}", 2, "under `path`"),
        ("env: {LD_LIBRARY_PATH: /lib}", 2, "under `library_paths`"),
        ("env: {A B: c}", 2, "not a variable's name"),
        ("labels: {imgbuild.cuda: 1}", 2, "reserved"),
        ("path: /srv/bin:$PATH", 2, "only the folders to add"),
        ("workdir: srv", 2, "not an absolute path"),
        ("library_paths: '/a#b'", 2, "cannot hold #"),
        ("cmd: a && b", 2, "[sh, -c,"),
        ("cmd: echo 'a", 2, "cannot split"),
        ("user: \x1b[0m", 2, "U+001B"),
        ("description: a\u2028b", 2, "U+2028"),
    ],
)
def test_a_fault_is_named_with_its_remedy(refusal, text, line, words):
    message = refusal(f"cuda: 12.1\n{text}\n")
    assert message.startswith(f"images/app.yaml:{line}: ")
    assert words in message


@pytest.mark.parametrize("text", ["", "# nothing\n", "apt: git\n", "packages: []\n", "cuda:\n"])
def test_a_spec_must_say_what_its_stack_is(refusal, text):
    assert "needs `cuda`, `packages` or `extends`" in refusal(text)


def test_a_legacy_code_page_is_not_guessed(refusal):
    assert "app.yaml:2: this line is not UTF-8" in refusal("cuda: 12.1\ndescription: für\n".encode("cp1252"))


@pytest.mark.parametrize("control", ["\n", "\r", "\0", "\x85"])
@pytest.mark.parametrize(
    "shape",
    [
        *(f"{key}: @" for key in ("base", "user", "workdir", "python", "flavor", "extends", "template")),
        *(f"{key}: [@]" for key in ("apt", "path", "library_paths", "entrypoint", "cmd", "packages")),
        *(f"{key}: {{@: /a}}" for key in ("env", "labels", "copy", "probes", "indexes")),
        *(f"{key}: {{a: @}}" for key in ("env", "labels", "copy", "indexes")),
    ],
)
def test_no_value_can_add_an_instruction(refusal, write, shape, control):
    write("a", "")
    assert "app.yaml:2: " in refusal("cuda: 12.1\n" + shape.replace("@", json.dumps(f"/a{control}RUN id")))


@pytest.mark.parametrize(
    "value", ["a;id", "$(id)", "ab`id`", "ab|id", "ab c", "-oX=1", "ab>f", "ab'", "ab\\", "a*"]
)
@pytest.mark.parametrize("shape", ["apt: [@]", "user: @", "base: @", "env: {@: a}", "labels: {@: a}"])
def test_no_name_can_reach_a_shell(refusal, shape, value):
    assert " is not " in refusal("cuda: 12.1\n" + shape.replace("@", json.dumps(value)))


@pytest.mark.parametrize(
    "line",
    [
        "indexes: {a: 'https://me:hunter2@host.example/simple'}",
        "indexes: {a: 'https://me:hunter2/x@host.example/simple'}",
        "indexes: {a: 'https://hunter2@host.example/simple'}",
        "indexes: {a: 'https://host.example/simple?token=hunter2'}",
        "base: me:hunter2@host.example/os",
        "packages: ['a @ https://me:hunter2@host.example/a-1-py3-none-any.whl']",
        "packages: ['--index-url=https://me:hunter2@host.example/simple']",
    ],
)
def test_a_password_is_refused_without_being_shown(refusal, line):
    assert "hunter2" not in refusal(f"cuda: 12.1\n{line}\n")


def test_unknown_keys_do_not_each_list_the_known_ones(refusal):
    message = refusal("cuda: 12.1\nzzz: 1\nqqq: 1")
    assert message.count("imgbuild schema") == 2 and "library_paths" not in message


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * limits.SPEC_BYTES, "256 KiB"),
        ("apt: " + "[" * 100_000, "16 levels"),
        (ALIAS_TOWER, "16 levels"),
        (LAUGHS, "10,000 values"),
        (f"packages: [&a {'a ' * 5_000}, {'*a, ' * 50}]", "64 KiB"),
        (f"run: [&a {'x' * 10_000}, {'*a, ' * 200}]", "1,048,576 characters"),
        (f"env: {{A: {'x' * (limits.VALUE_BYTES + 1)}}}", "16 KiB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_spec_over_a_limit_is_refused(refusal, text, limit):
    assert limit in refusal(f"cuda: 12.1\n{text}")


def test_a_fault_has_its_origin_and_cause_as_fields(load, project):
    with pytest.raises(BadInput) as caught:
        load("cuda: 12.1\npakages: [a]")
    error = caught.value
    assert (error.origin.file, error.origin.line) == (project / "images/app.yaml", 2)
    assert (error.cause, error.remedy) == ("unknown key 'pakages'", "Did you mean `packages`?")
