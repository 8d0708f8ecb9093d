"""One module for each strategy. Each has `launch`, which cuts a job into tasks, and the kernel itself."""
