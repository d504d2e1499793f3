"""The program that checks a CUDA stack from inside.

It runs in other people's images, so it uses the standard library of Python 3.8 alone, and of imgbuild only
what `probe_program` packs with it. `checks` judge and never load a library; `workers` load, each in a process
of its own.
"""
