"""The program fuzzer: draws whole programs, and compares them under a compile back end with eager PyTorch.

`writing` and `patterns` draw a program, `checking` runs it both ways, and `run` is the command.
"""
