"""What the runner knows of models: their shapes, RoPE tables, checkpoints and forward pass."""
