name: ernie-4.5-21b
hub_name: null # a mixture of experts, which task=generate does not run
num_layers: 28
num_heads: 20
num_kv_heads: 4
head_dim: 128
rope_style: interleaved
rope_theta: 500000.0
