name: qwen3-8b
hub_name: Qwen/Qwen3-8B # the checkpoint of task=generate
num_layers: 36
num_heads: 32
num_kv_heads: 8
head_dim: 128
rope_style: neox
rope_theta: 1000000.0
