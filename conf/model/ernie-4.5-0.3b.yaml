name: ernie-4.5-0.3b
hub_name: baidu/ERNIE-4.5-0.3B-PT # the checkpoint of task=generate
num_layers: 18
num_heads: 16
num_kv_heads: 2
head_dim: 128
rope_style: interleaved
rope_theta: 500000.0
