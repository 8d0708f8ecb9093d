"""One module for each way to lay windows over the lanes of a vector.

A module's `launch` cuts a job into tasks, its `cost` counts what they would do, and its kernel writes the
code. `_cpu.candidates` lists those that compete.
"""
