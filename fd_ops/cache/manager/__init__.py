"""Which block holds what: keys, leases, pools and eviction. Nothing here touches a tensor."""
