"""The link from a prefill process to a decode process, and its transports."""
