"""One host of a real cluster: its supervisor, its etcd member, its Ray node and its broker."""
