"""Where the soak's processes listen: all on loopback, or each broker in a network namespace."""

import subprocess

SUBNET = "10.77.0."
NOWHERE = "02:00:00:00:00:ff"  # No interface has this address, so frames to it vanish.


class Loopback:
    etcd = outside = "127.0.0.1"

    def add_host(self):
        return "127.0.0.1"

    def enter(self, address):
        return []

    def close(self):
        pass


class Namespaces:
    """Hosts on one bridge. The caller must be in a new namespace, which goes when it does."""

    outside, etcd = f"{SUBNET}1", f"{SUBNET}2"

    def __init__(self):
        self._holders = {}
        _ip([], "link set lo up", "link add name hub type bridge", "link set hub up")
        # Or the bridge would change its address whenever it gained a host.
        _ip([], "link set hub address 02:00:00:00:00:01")
        _ip([], *(f"address add {address}/24 dev hub" for address in (self.outside, self.etcd)))

    def add_host(self):
        number = 10 + len(self._holders)
        address, pipe = f"{SUBNET}{number}", subprocess.PIPE
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=pipe, stdout=pipe, bufsize=0)
        self._holders[address] = holder
        holder.stdin.write(b"\n")
        holder.stdout.readline()  # It is now in its namespace.
        _ip([], f"link add name port{number} type veth peer name wire netns {holder.pid}")
        _ip([], f"link set port{number} master hub up")
        inside = self.enter(address)
        _ip(inside, "link set lo up", f"address add {address}/24 dev wire", "link set wire up")
        return address

    def enter(self, address):
        """The prefix that runs a command on that host."""
        return ["nsenter", "--net", "--target", str(self._holders[address].pid)]

    def cut(self, host, target):
        """Silently drop what `host` sends to `target`."""
        _ip(self.enter(host), f"neighbour replace {target} lladdr {NOWHERE} dev wire")

    def mend(self, host, target):
        _ip(self.enter(host), f"neighbour flush to {target} dev wire nud permanent")

    def close(self):
        for holder in self._holders.values():
            holder.communicate()


def _ip(prefix, *commands):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
