"""Group clicks into visits, close those that have ended, and serve the open ones with FastAPI.

    pip install fastapi uvicorn
    tidings up
    python examples/visits.py [PORT]
    curl localhost:8000/clicks --json '[{"user": "u1", "page": "/", "at": '$(date +%s)'}]'
    curl localhost:8000/users/u1/visits

Clicks at most `gap_s` apart, by their own times, are one visit, in whatever order they arrive.
One that is over `grace_s` late, or as far in the future, goes to a journal of strays instead.
"""

import sys
import time
from dataclasses import dataclass

import tidings


@dataclass
class Click:
    user: str
    page: str
    at: int  # Unix seconds.


@dataclass
class Visit:
    user: str
    start: int
    end: int
    pages: dict[str, int]  # Clicks on each.


class Visits(tidings.Consumer[Click]):
    """The state holds:

    ("open", user, start) -> Visit
    ("ends", end, user)   -> start, an index that gives the visits in order of expiry
    "clock"               -> how far the clicks' time has come
    """

    state_type = Visit | int
    tick_s = 1

    def __init__(self, closed, strays, gap_s=1800, grace_s=300):
        self.closed, self.strays, self.gap_s, self.grace_s = closed, strays, gap_s, grace_s

    def consume(self, txn, clicks):
        # The clock follows the clicks, so that a backlog is not taken for late.
        now, clock, strays = int(time.time()), txn.state.get("clock", 0), []
        for click in clicks:
            if clock - self.grace_s <= click.at <= now + self.grace_s:
                self.add(txn.state, click)
                clock = max(clock, min(click.at, now))
            else:
                strays.append(click)
        txn.state["clock"] = clock
        txn.publish(self.strays, strays, key="user")

    def add(self, state, click):
        visit = Visit(click.user, click.at, click.at, {click.page: 1})
        # A click that arrives out of order may join two visits into one.
        for _, near in list(state.scan(prefix=("open", click.user))):
            if near.start - self.gap_s <= click.at <= near.end + self.gap_s:
                self.remove(state, near.user, near.start)
                visit.start, visit.end = min(visit.start, near.start), max(visit.end, near.end)
                for page, count in near.pages.items():
                    visit.pages[page] = visit.pages.get(page, 0) + count
        state["open", visit.user, visit.start] = visit
        state["ends", visit.end, visit.user] = visit.start

    def remove(self, state, user, start):
        visit = state.pop(("open", user, start))
        del state["ends", visit.end, user]
        return visit

    def on_tick(self, txn):
        state = txn.state
        if next(state.scan(prefix=("ends",)), None) is None:
            return  # An idle shard writes nothing.
        # Time passes without clicks too, or the last visits would never close.
        if state["clock"] < time.time():
            state["clock"] += self.tick_s
        horizon = state["clock"] - self.grace_s - self.gap_s
        ended = list(state.scan(stop=("ends", horizon), prefix=("ends",)))
        closed = [self.remove(state, user, start) for (_, _, user), start in ended]
        txn.publish(self.closed, closed, key="user")

    @tidings.query
    def open_visits(self, state, user: str):
        return [visit for _, visit in state.scan(prefix=("open", user))]


def make_api(cluster, app, source):
    from fastapi import FastAPI  # Here, so that shards do not need it.

    api, written = FastAPI(), {}

    @api.post("/clicks", status_code=204)
    async def add_clicks(clicks: list[Click]):
        for journal, offset in (await cluster.aio.publish(source, clicks, key="user")).items():
            written[journal] = max(offset, written.get(journal, 0))

    @api.get("/users/{user}/visits")
    async def open_visits(user: str):
        # The answer includes every click that this server has acknowledged.
        return await app.aio.query(user, "open_visits", user, read_through=dict(written) or None)

    return api


def main(cluster, port=8000):
    import uvicorn

    clicks = cluster.create("visits/clicks", partitions=2)
    outputs = {name: cluster.create(f"visits/{name}") for name in ("closed", "strays")}
    app = cluster.submit(Visits, name="visits", sources=clicks, params=outputs)
    app.wait()
    uvicorn.run(make_api(cluster, app, clicks), host="127.0.0.1", port=port)


if __name__ == "__main__":
    with tidings.connect() as cluster:
        main(cluster, *map(int, sys.argv[1:]))
