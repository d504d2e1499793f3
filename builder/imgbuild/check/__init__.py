"""The program that checks a CUDA stack from inside.

It runs in other people's images, so it imports only itself and the standard library of Python 3.8. The checks
judge and never load a library; `workers` load, each in a process of its own.
"""
