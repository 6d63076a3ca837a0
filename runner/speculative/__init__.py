"""Where the drafts of speculative decoding come from."""
