name: ernie-4.5-300b
hub_name: null # a mixture of experts, which task=generate does not run
num_layers: 54
num_heads: 64
num_kv_heads: 8
head_dim: 128
rope_style: interleaved
rope_theta: 500000.0
