"""Workloads: generated chats and users' files, read one request at a time."""
