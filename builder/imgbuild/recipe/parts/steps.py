"""The spec's own user, folder, files and commands, among the image's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from imgbuild.recipe.copies import chown_command, copied_files, copy_pattern, is_users, mode_commands
from imgbuild.recipe.folders import FileEntry, Files
from imgbuild.recipe.part import Draft, Job, Part
from imgbuild.recipe.placement import placed_copies
from imgbuild.recipe.tools import json_file, tool_files
from imgbuild.recipe.users import user_steps
from imgbuild.spec.model import Spec

_COMMAND = ("tools/image/prepare.py", "plan.json")
_SCRIPTS = ("/prepare.py", "/add_user.py", "/changes.py")


@dataclass
class Steps(Part):
    spec: Spec
    copied: Mapping[str, FileEntry]
    snapshot: Path | None
    name = "steps"

    def variables(self) -> dict[str, object]:
        spec, user, copies = self.spec, user_steps(self.spec), list(enumerate(self.spec.copy))
        given = [number for number, _ in copies if is_users(spec, number, self.copied)]
        return {
            "user_arguments": user.before,
            "late_user_arguments": user.after,
            "copies": [(copy_pattern(number, copy), copy.target) for number, copy in copies],
            "mode_commands": [mode_commands(number, copy, self.copied) for number, copy in copies],
            "copy_options": [f"--chown={spec.user} " * bool(user.before and it in given) for it, _ in copies],
            "chown_commands": [chown_command(spec, it, self.copied) for it in given if not user.before],
        }

    def context_files(self) -> Files:
        return copied_files(self.spec, self.snapshot)

    def add_to(self, draft: Draft, job: Job) -> None:
        """Run the steps, if there are any.

        Settings alone need no engine. Only a fork's template can set what the recipe's config does not.
        """
        spec = self.spec
        if not (spec.runs_steps or spec.copy or spec.user or spec.workdir):
            return
        if spec.runs_steps or not self._add_directly(draft, job):
            layers, config = job.steps(self.name, draft)
            draft.add("a step of the spec", layers)
            draft.config = config if spec.template else None

    def _add_directly(self, draft: Draft, job: Job) -> bool:
        """Try to make the copies into layers on the host, so that an edit starts no container."""
        spec = self.spec
        plan = {"user": spec.user, "workdir": spec.workdir, "targets": [copy.target for copy in spec.copy]}
        files = {name: it for name, it in tool_files("image").items() if name.endswith(_SCRIPTS)}
        layers, facts = job.preparation(files | {"plan.json": json_file(plan)}, _COMMAND, draft)
        copies = placed_copies(spec, self.copied, self.snapshot, facts)
        if copies is not None:
            draft.add("the user and the working folder", layers)
            for copy, members in zip(spec.copy, copies, strict=True):
                draft.add(f"files in {copy.target}", [job.copy(members, draft)] if members else [])
        return copies is not None
