# @package _global_
# How much does adaptive eviction gain over LRU on a trace, at each cache size?
# Needs workload.path.
defaults:
  - override /task: capacity
  - override /workload: file

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cache.eviction: lru,adaptive
