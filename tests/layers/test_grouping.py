import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgbuild.errors import Refused
from imgbuild.image.recipe import LayerPlan, plan_layers
from imgbuild.image.splice import group_layers, split_group
from imgbuild.lock import Wheel
from imgbuild.oci.store import Store
from support.layers import SITE, contents, splice, unpacked
from support.wheels import make_wheel

MB = 1_000_000


def wheel(name, size, role="other"):
    sha256 = hashlib.sha256(name.encode()).hexdigest()
    filename = f"{name}-1-py3-none-any.whl"
    return Wheel(name=name, version="1", filename=filename, size=size, sha256=sha256, role=role)


def stack(sizes, prefix="p"):
    return [wheel(f"{prefix}{number}", size) for number, size in enumerate(sizes)]


sizes = st.lists(st.sampled_from([1000, MB // 2, 3 * MB, 7 * MB, 9 * MB, 800 * MB]), max_size=120)


def test_nvidias_and_large_wheels_get_a_layer_each_in_lock_order():
    nvtx, cudnn, torch = (
        wheel("nvtx", 99, "cuda"),
        wheel("cudnn", 700 * MB, "cudnn"),
        wheel("torch", 800 * MB),
    )
    six = wheel("six", 11_000)

    assert plan_layers([nvtx, cudnn, torch, six], []) == LayerPlan((nvtx, cudnn, torch), ((six,),))


def test_one_more_small_package_changes_one_group():
    wheels = stack([800 * MB, 20 * MB, *[MB // 2] * 30])
    before, after = plan_layers(wheels, []), plan_layers([*wheels, wheel("new", MB)], [])

    assert after.own == before.own
    assert len(set(after.groups) - set(before.groups)) == 1


def test_a_tiny_package_shares_no_layer_with_a_larger_one_and_comes_after_them():
    tiny, plan = wheel("new", 100_000), plan_layers([*stack([7 * MB, MB] * 4), wheel("new", 100_000)])

    assert plan.groups[-1] == (tiny,)
    assert all(len({wheel.size for wheel in group}) == 1 for group in plan.groups)


def test_a_group_comes_apart_into_the_layers_that_made_it(store, tmp_path):
    files = {"ns/__init__.py": "", "odd name/é.txt": "x", "a-1.0.data/data/lib64/f": "y", "z": ""}
    wheels = [
        make_wheel(tmp_path, "a", files=files, scripts={"a": "a:b"}),
        make_wheel(tmp_path, "b", files={"ns/__init__.py": ""}),
    ]
    parts = [splice(store, path) for path in wheels]
    group = group_layers(store, parts)
    for part in parts:
        store.evict(part.blob.digest)

    split_group(store, group)

    pieces = [store.recall(part.diff_id) for part in parts]
    store.evict(group.blob.digest)
    assert group_layers(store, pieces) == group


def test_many_middling_wheels_do_not_swell_the_groups():
    plan = plan_layers(stack([7 * MB] * 12 + [MB // 2] * 30), [])

    assert sum(wheel.size for group in plan.groups for wheel in group) == 15 * MB


@given(sizes, sizes, sizes)
def test_a_parents_layers_start_its_childs_and_all_stay_in_budget(first, second, third):
    wheels, inherited, parent = [], [], ()
    for generation in (stack(first, "a"), stack(second, "b"), stack(third, "c")):
        wheels += generation
        plan = plan_layers(wheels, inherited)

        assert plan.own[: len(parent)] == parent
        assert 2 * len(plan.own) + len(plan.groups) <= 84
        placed = [*plan.own, *(wheel for group in plan.groups for wheel in group)]
        assert sorted(wheel.name for wheel in placed) == sorted(wheel.name for wheel in wheels)
        inherited, parent = [*inherited, len(wheels)], plan.own


def test_a_group_is_its_layers_stacked_with_each_path_once(store, tmp_path):
    first = splice(
        store, make_wheel(tmp_path, "a", files={"ns/__init__.py": "", "ns/x": "a"}, scripts={"a": "a:b"})
    )
    second = splice(store, make_wheel(tmp_path, "b", files={"ns/__init__.py": "", "ns/x": "b"}))

    group = group_layers(store, [first, second])

    assert contents(store, group) == contents(store, first) | contents(store, second)
    assert contents(store, group)[f"{SITE}/ns/x"] == b"b"
    assert unpacked(store, group)["opt/venv/bin/a"][0].mode == 0o755


def test_a_group_is_the_same_from_any_cache_and_is_made_once(store, tmp_path):
    wheels, other = [make_wheel(tmp_path, name) for name in "ab"], Store(tmp_path / "other")
    parts = [splice(store, path) for path in wheels]
    group = group_layers(store, parts)
    store.evict(parts[0].blob.digest)

    assert group_layers(store, parts) == group
    assert group_layers(other, [splice(other, path) for path in wheels]) == group


def test_a_file_where_another_package_has_a_folder_is_refused(store, tmp_path):
    parts = [
        splice(store, make_wheel(tmp_path, name, files={path: ""}))
        for name, path in (("a", "x"), ("b", "x/y"))
    ]

    with pytest.raises(Refused, match="site-packages/x is both a file and a folder"):
        group_layers(store, parts)
