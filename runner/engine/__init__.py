"""The serving loop: requests, scheduler, one batch, one plan, the layers, commit."""
