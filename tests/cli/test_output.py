"""What `build` prints. The image and its receipt are composed, so that no engine is needed."""

import json

import pytest
from typer.testing import CliRunner

from imgbuild.build.pipeline import Built
from imgbuild.cli.app import app
from imgbuild.image.recipe import Recipe
from imgbuild.lock import existing_lock
from imgbuild.probe.model import Check
from support.releases import compose_image, make_receipt

PASSED = Check(id="load.cudnn", status="passed", summary="cuDNN loads")
SKIPPED = Check(id="gpu.driver", status="skipped", summary="no driver")
WARNING = Check(id="pip.check", status="warning", summary="a pin is broken", remedy="Drop the override.")
FAILED = Check(id="import.av", status="failed", summary="av does not import", remedy="Add libavcodec.")


@pytest.fixture
def build(tmp_path, empty_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    (tmp_path / "images/demo.yaml").write_text("cuda: 12.1\n")
    image = compose_image()

    def run(checks, *arguments):
        receipt = make_receipt(image.id, failed=FAILED in checks).model_copy(update={"checks": tuple(checks)})

        def built(spec, *_):
            return Built(Recipe(spec, existing_lock(spec), image.platform), image, receipt)

        monkeypatch.setattr("imgbuild.cli.building.build_image", built)
        monkeypatch.setattr("imgbuild.build.pipeline.build_image", built)
        result = CliRunner().invoke(app, ["build", *arguments], catch_exceptions=False)
        assert result.exit_code == (FAILED in checks)
        return result.stdout

    return run


def test_a_passing_build_says_what_was_built_and_sums_up_its_checks(build):
    what, checks, how = build([PASSED, SKIPPED], "demo").split("\n\n")
    assert what.startswith("Built localhost/imgbuild/demo")
    total, gpu = checks.splitlines()
    assert total == "Checks passed: 1 passed, 1 skipped."
    assert gpu.startswith("The GPU checks did not run")
    assert "imgbuild run demo" in how


@pytest.mark.parametrize("specs", ["demo", "--all"])
@pytest.mark.parametrize("check", [WARNING, FAILED], ids=["warning", "failure"])
def test_warnings_and_failures_are_shown_with_their_remedies(build, check, specs):
    printed = build([PASSED, check], specs)
    assert check.summary in printed
    assert f"Remedy: {check.remedy}" in printed
    assert PASSED.id not in printed


@pytest.mark.parametrize("specs", ["demo", "--all"])
def test_verbose_lists_every_check(build, specs):
    printed = build([PASSED, SKIPPED], specs, "--verbose")
    assert PASSED.summary in printed
    assert SKIPPED.summary in printed


def test_json_has_every_check(build):
    checks = json.loads(build([PASSED, WARNING], "demo", "--json"))["checks"]
    assert [it["id"] for it in checks] == [PASSED.id, WARNING.id]
