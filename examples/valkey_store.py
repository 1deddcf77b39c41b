"""A kind of store of your own: `txn.state` in Valkey or Redis.

    class Counts(tidings.Consumer[Line]):
        store = Valkey("redis://localhost:6379")

State is as durable as the server is. Run that with `appendonly yes` and `appendfsync always`.
"""

from contextlib import nullcontext

import valkey

import tidings

PAGE = 256


class Valkey(tidings.StateStore):
    def __init__(self, url):
        self.url = url

    def open(self, place):
        return Session(valkey.from_url(self.url, socket_timeout=30), place.identity)


class View(tidings.StateView):
    """Values are in a hash, and their keys in a sorted set too, for scans."""

    def __init__(self, server, identity):
        self.server, self.identity = server, identity
        self.values, self.keys = f"{{{identity}}}:values", f"{{{identity}}}:keys"

    def get(self, key):
        return self.server.hget(self.values, key)

    def scan(self, start, stop):
        low = b"[" + start
        while keys := self.server.zrangebylex(self.keys, low, b"(" + stop, 0, PAGE):
            items = zip(keys, self.server.hmget(self.values, keys), strict=True)
            yield from (item for item in items if item[1] is not None)
            low = b"(" + keys[-1]


class Session(View, tidings.StoreSession):
    def __init__(self, server, identity):
        super().__init__(server, identity)
        self.fence, self.last = f"{{{identity}}}:fence", f"{{{identity}}}:checkpoint"
        # In one step, so that it is never the checkpoint of a later primary.
        self.turn, self.found = server.pipeline().incr(self.fence).get(self.last).execute()

    def checkpoint(self):
        return self.found

    def commit(self, changes, checkpoint):
        def write(pipe):
            if int(pipe.get(self.fence)) != self.turn:
                raise tidings.errors.NotPrimaryError(f"another primary has opened {self.identity}")
            pipe.multi()
            if deleted := [key for key, value in changes.items() if value is None]:
                pipe.hdel(self.values, *deleted).zrem(self.keys, *deleted)
            if put := {key: value for key, value in changes.items() if value is not None}:
                pipe.hset(self.values, mapping=put).zadd(self.keys, dict.fromkeys(put, 0))
            pipe.set(self.last, checkpoint)

        self.server.transaction(write, self.fence)  # It fails if the fence moves meanwhile.

    def read(self):
        # Each read sees whole commits, but two reads of one query may see different ones.
        return nullcontext(View(self.server, self.identity))

    def close(self):
        self.server.close()
