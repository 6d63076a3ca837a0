name: smollm2-135m
hub_name: HuggingFaceTB/SmolLM2-135M-Instruct # the checkpoint of task=generate
num_layers: 30
num_heads: 9
num_kv_heads: 3
head_dim: 64
rope_style: neox
rope_theta: 100000.0
