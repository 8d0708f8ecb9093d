"""What several strategies use: a job and its axes, its tensors, and common walks over them."""
