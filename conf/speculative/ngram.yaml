# Drafts are what followed the context's last few tokens when they occurred before.
method: ngram
num_speculative_tokens: 5
min_ngram_size: 3 # a shorter repeat gives no drafts
max_ngram_size: 16 # among repeats this long, the latest is taken
