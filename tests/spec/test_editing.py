"""Adding constraints to a spec file as its author wrote it."""

import pytest
import yaml

from imgbuild.spec.reading import with_entries


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# mine\ncuda: 12.1  # why\n", "# mine\ncuda: 12.1  # why\nconstraints: [b<=2]\n"),
        ("cuda: 12.1", "cuda: 12.1\nconstraints: [b<=2]\n"),
        ("---\n  cuda: 12.1\n...\n", "---\n  cuda: 12.1\n  constraints: [b<=2]\n...\n"),
        ("run:\n- |\n  true\n# end\n", "run:\n- |\n  true\n# end\nconstraints: [b<=2]\n"),
        ("constraints: [a<1]  # é\ncuda: 12.1\n", "constraints: [a<1, b<=2]  # é\ncuda: 12.1\n"),
        ("constraints: [\n  a<1,  # x\n]\n", "constraints: [\n  a<1, b<=2,  # x\n]\n"),
        ("constraints: []\n", "constraints: [b<=2]\n"),
        (
            "constraints:\n  - a<1  # x\n\n# y\ncuda: 12\n",
            "constraints:\n  - a<1  # x\n  - b<=2\n\n# y\ncuda: 12\n",
        ),
        ("constraints:\n- 'a<1'", "constraints:\n- 'a<1'\n- b<=2"),
        ("constraints:  # none\ncuda: 12\n", "constraints: [b<=2]  # none\ncuda: 12\n"),
        ("constraints: a<1\n", 'constraints: ["a<1", b<=2]\n'),
        ('{"cuda": "12.1"}', '{"constraints": ["b<=2"], "cuda": "12.1"}'),
    ],
)
@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        ("", "utf-8", "\n"),
        ("\ufeff", "utf-8", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("\ufeff", "utf-16-be", "\n"),
    ],
)
def test_every_other_byte_stays(before, after, mark, encoding, newline):
    def saved(text):
        return (mark + text.replace("\n", newline if "\n" in before else "\n")).encode(encoding)

    edited = with_entries(saved(before), "constraints", ["b<=2"])
    assert edited == saved(after)
    assert yaml.safe_load(edited)["constraints"][-1] == "b<=2"
