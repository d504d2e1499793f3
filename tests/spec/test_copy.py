import os

import pytest

COPY = "cuda: 12.1\ncopy: {certs/: /etc/certs/}"


@pytest.fixture
def certs(write, project):
    (project.parent / "secret").write_text("outside")
    return write("certs/deep/ca.pem", "").parents[1]


def test_links_and_loops_inside_the_folder_are_fine(load, certs):
    (certs / "alias.pem").symlink_to("deep/ca.pem")
    (certs / "deep/up").symlink_to("..")
    (copy,) = load(COPY).copy
    assert (copy.source, copy.target) == (certs, "/etc/certs/")


@pytest.mark.parametrize("source", ["../../secret", "certs/../../../secret", "{project}/../secret", "../.."])
def test_a_path_cannot_leave_the_project(refusal, certs, project, source):
    assert "outside the project" in refusal(f"cuda: 12.1\ncopy:\n  {source.format(project=project)}: /x")


def test_a_link_deep_inside_cannot_leave_the_folder(refusal, certs, project):
    (certs / "deep/key").symlink_to(project.parent / "secret")
    assert "'certs/deep/key' leads outside" in refusal(COPY)


def test_a_chain_of_links_cannot_leave_the_folder(refusal, certs, write):
    write("other/file", "").with_name("key").symlink_to("../../../secret")
    (certs / "more").symlink_to("../other")
    assert "'certs/more/key' leads outside" in refusal(COPY)


def test_a_pipe_is_refused(refusal, certs):
    os.mkfifo(certs / "pipe")
    assert "socket, pipe or device" in refusal(COPY)


def test_a_relative_target_starts_from_the_workdir(load, refusal, certs):
    assert load("cuda: 12.1\nworkdir: /srv\ncopy: {certs: .}").copy[0].target == "/srv/"
    assert "set `workdir`" in refusal("cuda: 12.1\ncopy: {certs: .}")
