"""What everything else stands on: devices, frameworks, streams and host memory."""
