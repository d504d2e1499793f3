"""An image claims only the GPUs that its compilers can target, each with the driver that it needs."""

from imgbuild.check.nvidia import driver_suffices
from imgbuild.fetch.claims import newer_drivers
from imgbuild.image.recipe import Recipe
from imgbuild.lock import existing_lock
from imgbuild.project.bake import ci_matrix
from imgbuild.spec.loading import load_spec


def recipe(name):
    spec = load_spec(name)
    return Recipe(spec, existing_lock(spec), "linux/amd64")


def test_a_gpu_that_is_served_by_ptx_has_a_driver_of_its_own():
    assert recipe("cu121-cudnn8-whisper").labels["imgbuild.gpu-drivers"] == "sm_90=535.54.03"
    assert newer_drivers(recipe("cu121-cudnn8-torch2.3").stack) == {}


def test_jetsons_driver_runs_cuda_13_also_by_an_older_lock():
    assert driver_suffices("580.00", recipe("cu130-cudnn9-runtime").stack.driver)
    assert (driver_suffices("580.00", "580.65.06"), driver_suffices("575.51", "580.65.06")) == (True, False)


def test_ci_sends_an_image_to_a_runner_that_it_serves():
    specs = list(map(load_spec, ("cu121-cudnn8-torch2.3", "cu128-cudnn9-torch2.10")))
    entries = ci_matrix(specs, runners=["RTX 5090", "T4"])["include"]
    assert [entry["runners"][0][-1] for entry in entries] == ["sm_75", "sm_120"]
