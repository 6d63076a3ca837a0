# Build one rank's caches and share them until SIGINT or SIGTERM. cache.attach=true uses them.
name: cache_server
