"""Reads the names that people give GPUs: a card's, a compute capability or an architecture."""

import difflib
import re

from imgbuild.check.gpus import ARCHITECTURES, JETSON
from imgbuild.errors import BadInput

# Words in what nvidia-smi and cloud consoles print that never change the architecture.
_NOISE = re.compile(
    r"nvidia|tesla|geforce|quadro|gpu|laptop|generation|blackwell|server|workstation|edition"
    r"|ti|super|sxm\d*|pcie|nvl|hbm\d*e?|mega|\d+gb?"
)


def _card_key(name: str) -> str:
    words = [word for word in re.findall(r"[a-z0-9]+", name.lower()) if not _NOISE.fullmatch(word)]
    return re.sub(r"^(rtx|gtx)|(?<=\d)(ti)?(super)?$", "", "".join(words))


_CARDS = {_card_key(card): (card, row.name) for row in ARCHITECTURES for card in row.cards.split(", ")}


def gpu_architecture(name: str) -> str:
    """Return `sm_XY` for a card's name, a compute capability or an architecture, however it is spelt."""
    if number := re.fullmatch(r"(?:sm|compute|cc)?[ _-]?(\d{1,2})\.?(\d)[af]?", name.strip().lower()):
        architecture = f"sm_{int(number[1])}{number[2]}"
        if int(architecture[3:]) in JETSON or any(row.name == architecture for row in ARCHITECTURES):
            return architecture
        # A spelt-out architecture newer than the table must stay usable.
        if int(architecture[3:]) > int(ARCHITECTURES[-1].name[3:]) and not name.strip().isdigit():
            return architecture
    key = _card_key(name)
    if key in _CARDS:
        return _CARDS[key][1]
    close = difflib.get_close_matches(key, _CARDS, n=1)
    guess = f"Did you mean {_CARDS[close[0]][0]}? " if close else ""
    raise BadInput(
        f"{name!r} is not a GPU that imgbuild knows",
        f"{guess}For any card, give its compute capability, such as 8.6 or sm_86: "
        "`nvidia-smi --query-gpu=compute_cap --format=csv` prints it.",
    )
