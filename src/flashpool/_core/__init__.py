"""What pooling means: functions, reductions, geometry and the checks on a call. Nothing here pools."""
