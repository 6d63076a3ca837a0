"""One suite for every device and kernel set. What a device cannot do is skipped by its table."""
