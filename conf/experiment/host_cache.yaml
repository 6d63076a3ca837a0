# @package _global_
# How much host cache does a trace need behind the device's? Needs workload.path.
defaults:
  - override /task: capacity
  - override /workload: file

task:
  gib: [16] # on the device

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cache.host_gib: null,16,64,256,1024
