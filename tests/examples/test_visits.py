import itertools
import json
import re
import signal
import time
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from examples.visits import Click, Visits
from tidings.testing import Driver

PARAMS = {"closed": "name=closed", "strays": "name=strays", "gap_s": 10, "grace_s": 30}


@pytest.fixture
def driver():
    with Driver(Visits, PARAMS) as driver:
        yield driver


def clicks(user, *times):
    return [Click(user, "/", at) for at in times]


def spans(visits):
    return [(each["start"], each["end"], each["pages"]["/"]) for each in visits]


def test_the_order_of_arrival_does_not_matter(driver):
    orders = list(itertools.permutations([101, 110, 120, 131]))
    for number, order in enumerate(orders):
        # Each order has a time of its own, so that none is late because of the one before.
        shift = 1000 * number
        driver.consume(clicks(f"u{number}", *(at + shift for at in order[:3])))
        driver.consume(clicks(f"u{number}", order[3] + shift, 120 + shift))
        assert spans(driver.query("open_visits", f"u{number}")) == [
            (101 + shift, 120 + shift, 4),
            (131 + shift, 131 + shift, 1),
        ]


def test_a_visit_closes_once_no_click_could_join_it(driver):
    driver.consume(clicks("a", 100, 105) + clicks("ab", 144))
    driver.tick()
    assert driver.published["name=closed"] == []  # A click at 115 would still be in time.
    driver.tick()
    assert spans(driver.published["name=closed"]) == [(100, 105, 2)]
    assert driver.query("open_visits", "a") == []
    for _ in range(50):
        driver.tick()
    assert spans(driver.published["name=closed"]) == [(100, 105, 2), (144, 144, 1)]


def test_late_and_future_clicks_are_set_aside(driver):
    future = int(time.time()) + 86400
    driver.consume(clicks("a", 100, future, 70, 69))
    assert [each["at"] for each in driver.published["name=strays"]] == [future, 69]
    assert spans(driver.query("open_visits", "a")) == [(70, 70, 1), (100, 100, 1)]


def test_the_server_reads_its_writes_and_visits_expire(start, cluster):
    server = start("visits.py", "0", apps=["visits"])
    said = ""
    while not (listening := re.search(r"running on (http://127\.0\.0\.1:\d+)", said)):
        said += (line := server.stdout.readline())
        assert line, said

    def call(path, body=None):
        data = body and json.dumps(body).encode()
        request = Request(listening[1] + path, data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.loads(response.read() or b"null")

    now = int(time.time())
    assert call("/users/u1/visits") == []
    call("/clicks", [{"user": "u1", "page": "/", "at": now - ago} for ago in (9000, 9060, 60, 0)])
    assert spans(call("/users/u1/visits"))[-1] == (now - 60, now, 2)
    while not (closed := list(cluster.read("name=visits/closed"))):
        time.sleep(0.1)
    assert spans(closed) == [(now - 9060, now - 9000, 2)]
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == 0, server.stdout.read()
