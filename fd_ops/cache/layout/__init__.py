"""What a cache consists of: its groups of layers, their formats, and their tensors."""
