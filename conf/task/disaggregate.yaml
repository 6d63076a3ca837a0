# Prompts in a prefill process, the rest in a decode process, and the cache sent between them.
defaults:
  - replay@_here_
  - generate@_here_
  - _self_

name: disaggregate
compute: replay # or generate
role: both # or prefill or decode alone, with one of the next two; decode reads the workload
listen: null # host:port at which to wait for the other role; off loopback, set FD_OPS_TOKEN
peer: null # host:port at which the other role waits
transport: ipc # on one host; mooncake between hosts
connect_timeout_s: 300 # for the other role to start
timeout_s: 10 # after which a silent peer counts as lost
