"""One module for each strategy. Its `launch` cuts a job into tasks, and its kernel writes the code.

`tensors`, `walks`, `passes`, `pixels` and `outputs` hold what several strategies share.
"""
