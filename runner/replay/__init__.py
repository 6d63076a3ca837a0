"""Made-up activations in place of a model, and the check of what attention makes of them."""
