# @package _global_
device:
  kind: iluvatar # through Paddle

# What works on these cards.
cache:
  block_size: 16
  enable_prefix_caching: false
