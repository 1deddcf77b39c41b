"""Places items on members through etcd. Knows nothing of journals or shards."""
