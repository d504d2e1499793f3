"""The spec's own user, folder, files and commands, among the image's settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from imgbuild.recipe.copies import copied_files, copy_pattern, mode_commands
from imgbuild.recipe.folders import FileEntry, Files
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.users import user_steps
from imgbuild.spec.model import Spec

_WRITES_FILES = re.compile(r"^(RUN|COPY|WORKDIR) ", re.MULTILINE)


@dataclass
class Steps(Part):
    spec: Spec
    copied: Mapping[str, FileEntry]
    snapshot: Path | None
    name = "steps"

    def variables(self) -> dict[str, object]:
        user, copies = user_steps(self.spec), list(enumerate(self.spec.copy))
        return {
            "user_arguments": user.before,
            "late_user_arguments": user.after,
            "copies": [(copy_pattern(number, copy), copy.target) for number, copy in copies],
            "mode_commands": [mode_commands(number, copy, self.copied) for number, copy in copies],
        }

    def context_files(self) -> Files:
        return copied_files(self.spec, self.snapshot)

    def add_to(self, draft: Draft, job: Job) -> None:
        """Run the steps, if there are any.

        Settings alone need no engine. Only a fork's template can set what the recipe's config does not.
        """
        if self.spec.template or _WRITES_FILES.search(job.dockerfile(self.name)):
            layers, config = job.steps(self.name, draft)
            draft.add("a step of the spec", layers)
            draft.config = config if self.spec.template else None
