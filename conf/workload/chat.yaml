# Generated conversations that share a system prompt. Each turn repeats the turns before it.
name: chat
max_new_tokens: 32
num_conversations: 8
num_turns: 3 # requests in each conversation
system_tokens: 512 # about this many in the shared system prompt
turn_tokens: 128 # about this many in each user message
seed: 0
