dtype: block_wise_fp8 # E4M3, with one scale for each token and KV head
