"""The fuzzer. `kinds` holds what it calls, `blocks` divides a run, and `python -m support.fuzz` runs one."""
