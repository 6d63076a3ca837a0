# @package _global_
# What does FP8 save in memory and time, and what does it cost in error?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cache: bf16,block_wise_fp8
