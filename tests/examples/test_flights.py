import zipfile

import pyarrow.csv
import pytest
from pyarrow.compute import field

from examples.flights import Flight, Routes, data_file
from tidings.testing import Driver


def test_a_flight_that_did_not_arrive_has_no_part_in_the_mean():
    with Driver(Routes) as driver:
        driver.consume([Flight("UA", "EWR", "IAH", 1, 10), Flight("UA", "EWR", "IAH", 1, None)])
        driver.consume([Flight("UA", "EWR", "ORD", 2, -5), Flight("AA", "JFK", "MIA", 1, None)])
        assert driver.query("carriers") == [("UA", 3, 2.5), ("AA", 1, None)]
        assert driver.query("carriers", month=2) == [("UA", 1, -5)]
        assert driver.query("busiest", 1) == [("EWR", "IAH", 2), ("JFK", "MIA", 1)]


def test_the_view_of_every_flight_agrees_with_arrow(run, cluster):
    printed = run("flights.py", apps=["flights"])
    assert printed[0] == "336,776 flights"

    def query(*arguments):
        [rows] = cluster.app("flights").query_all(*arguments).values()
        return rows

    with zipfile.ZipFile(data_file()) as archive, archive.open("flights.csv") as file:
        table = pyarrow.csv.read_csv(file)
    for month, part in ((None, table), (7, table.filter(field("month") == 7))):
        means = part.group_by("carrier").aggregate([([], "count_all"), ("arr_delay", "mean")])
        assert query("carriers", month) == [
            (row["carrier"], row["count_all"], pytest.approx(row["arr_delay_mean"]))
            for row in means.sort_by([("arr_delay_mean", "descending")]).to_pylist()
        ]
    routes = table.group_by(["origin", "dest"]).aggregate([([], "count_all")]).to_pylist()
    expected = [(row["origin"], row["dest"], row["count_all"]) for row in routes]
    assert query("busiest", 1000) == sorted(expected, key=lambda row: (row[0], -row[2], row[1]))
