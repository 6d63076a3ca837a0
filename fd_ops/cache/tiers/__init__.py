"""Where blocks go when the device is full: host memory and stores, and the moves between them."""
