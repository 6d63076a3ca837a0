"""The Paddle custom ops: registering them, calling them, and adding them to static graphs."""
