# Greedy decoding with a real checkpoint.
name: generate
ignore_eos: false # go on to workload.max_new_tokens past an end-of-sequence token
