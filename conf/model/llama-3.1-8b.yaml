name: llama-3.1-8b
hub_name: meta-llama/Llama-3.1-8B-Instruct # the checkpoint of task=generate
num_layers: 32
num_heads: 32
num_kv_heads: 8
head_dim: 128
rope_style: neox
rope_theta: 500000.0
rope_scaling:
  rope_type: llama3
  factor: 8.0
  low_freq_factor: 1.0
  high_freq_factor: 4.0
  original_max_position_embeddings: 8192
