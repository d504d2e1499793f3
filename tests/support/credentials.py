"""Credentials that belong to nobody. They are made at run time, so that no scanner finds one here."""

import base64
import random
import string

HEX = "0123456789abcdef"
LETTERS = string.ascii_letters


def noise(length, alphabet=LETTERS + string.digits, seed=0):
    return "".join(random.Random(f"{length} {seed}").choices(alphabet, k=length))


def pem(kind="PRIVATE KEY", headers=""):
    body = base64.b64encode(random.Random(kind).randbytes(480)).decode()
    lines = "\n".join(body[at : at + 64] for at in range(0, len(body), 64))
    return f"-----BEGIN {kind}-----\n{headers}{lines}\n-----END {kind}-----\n"


HF = "hf_" + noise(34, LETTERS)
GITHUB = "ghp_" + noise(36)
WORD = "hunter" + "2"
