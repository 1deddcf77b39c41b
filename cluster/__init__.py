"""Start, join and stop a cluster; submit consumers and reach their shards."""
