# @package _global_
# How much does adaptive eviction gain over LRU on a trace, at each cache size?
# Needs workload.path.
defaults:
  - override /task: capacity
  - override /workload: file

task:
  gib: [8, 32, 128, 512]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cache.eviction: lru,adaptive
