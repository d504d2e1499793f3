"""When the spec's `user` is created: before its steps, by one of them, or after them."""

import re
from itertools import pairwise
from typing import NamedTuple

from imgbuild.spec.model import Spec

_ACCOUNT_COMMAND = re.compile(r"\b(useradd|adduser|groupadd|addgroup)\b((?:\\\n|[^;&|\n])*)")
_WORD = re.compile(r"""(?<!\S)-u(?=\d)|[^\s="'()\\]+""")
# Their values are not the name of the account.
_OTHER_OPTIONS = re.compile(r"-[a-z]*[cgGp]|--(comment|gecos|gid|groups|ingroup|password)")


class UserSteps(NamedTuple):
    """The arguments of add_user.py, at the place where it runs."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def user_steps(spec: Spec) -> UserSteps:
    if not spec.user:
        return UserSteps()
    commands = [match for step in spec.run for match in _ACCOUNT_COMMAND.finditer(step)]
    additions = [match[2] for match in commands if "user" in match[1]]
    if any(_names(arguments, spec.user.partition(":")[0]) for arguments in additions):
        return UserSteps()
    # A variable may hold this user's name, and useradd fails for an account that exists.
    if any(re.search(r"[$`]", arguments) for arguments in additions):
        return UserSteps(after=(spec.user,))
    ids = sorted({word for match in commands for word in _WORD.findall(match[2]) if word.isdecimal()})
    workdir = [spec.workdir] if spec.workdir else []
    return UserSteps(before=(*(f"--taken={number}" for number in ids), spec.user, *workdir))


def _names(arguments: str, user: str) -> bool:
    words = ["", *_WORD.findall(arguments)]
    return any(word == user and not _OTHER_OPTIONS.fullmatch(option) for option, word in pairwise(words))
