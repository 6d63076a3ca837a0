# Requests from a JSON Lines file: prompts, chat messages, token ids or a Mooncake trace.
name: file
path: ???
max_new_tokens: null # null: a row's output_length, or 32 if it has none
trace_block_size: 512 # prompt tokens that each of a trace row's hash_ids stands for
