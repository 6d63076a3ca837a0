dtype: float32 # on the CPU only
