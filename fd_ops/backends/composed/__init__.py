"""Cache write and attention as batched Paddle operations, for a device that has no kernels."""
