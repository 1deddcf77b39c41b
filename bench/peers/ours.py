"""Tidings, and the two baselines that need nothing installed."""

from importlib.metadata import version

import tidings
from bench.peers.gazette import Gazette
from bench.peers.system import System, python_module


class Tidings(System):
    def missing(self, workload):
        return Gazette(self.options).lacks("load") if workload.go_client else None

    def version(self):
        return version("tidings")

    def serve(self, servers, workload):
        if workload.load == "spark":
            return {"reader": "tidings"}
        brokers = 4 if workload.load == "pulse" else 3
        cluster = servers.enter_context(tidings.local(servers.folder / "cluster", brokers=brokers))
        endpoints = [f"http://{each}" for each in cluster.address.split(",")]
        return {"address": cluster.address, "brokers": endpoints, "store": cluster.store}

    def generator(self, workload):
        if workload.go_client:
            return Gazette(self.options).generator(workload)
        return python_module("spark_load" if workload.load == "spark" else "ours_load")


class Spark(System):
    def version(self):
        return version("pyspark")

    def serve(self, servers, workload):
        return {"reader": "json"}

    def generator(self, workload):
        return python_module("spark_load")


class Limit(System):
    def generator(self, workload):
        return python_module("chain")
