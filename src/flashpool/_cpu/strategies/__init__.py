"""One module for each way to lay windows over the lanes of a vector.

A module's `launch` cuts a job into tasks, and its kernel writes the code. `choosing` picks among them.
"""
