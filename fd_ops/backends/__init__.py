"""Who serves an op: a device's library, called directly or through Paddle, or composed ops."""
