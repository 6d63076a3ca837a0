"""The ops. Use them through `fd_ops`."""
