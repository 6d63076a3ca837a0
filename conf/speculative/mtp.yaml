# Multi-token prediction, for task=replay: draft layers with a block pool of their own.
method: mtp
num_extra_cache_layer: 1
num_speculative_tokens: 1
acceptance_rate: 0.8 # there are no MTP weights, so each draft is right with this probability
seed: 0
