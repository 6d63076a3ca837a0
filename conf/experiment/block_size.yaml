# @package _global_
# Small blocks find more of a prefix, and large ones are cheaper to manage. Which size wins?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cache.block_size: 16,64,256
