"""Workloads: generated chats and users' files, read one request at a time."""

from runner.workload.reader import read_requests
from runner.workload.request import Request

__all__ = ["Request", "read_requests"]
