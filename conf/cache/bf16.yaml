dtype: bfloat16
