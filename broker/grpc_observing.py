"""Vitals over gRPC."""

import msgspec

from ..protocol.proto import cluster_pb2 as pb
from ..runtime.tokens import Right
from .gate import Gate
from .grpc_replies import Context, aborting, authorization
from .observer import Observer


class ObservingCalls:
    def __init__(self, gate: Gate, observer: Observer) -> None:
        self._gate = gate
        self._observer = observer

    async def vitals(self, request: pb.VitalsRequest, context: Context) -> pb.VitalsResponse:
        async with aborting(context):
            right = Right.REPLICATE if request.own else Right.LIST
            grant = self._gate.admit(authorization(context), right)
            observer = self._observer
            told = (await observer.own()).part if request.own else await observer.vitals(grant)
            return pb.VitalsResponse(json=msgspec.json.encode(told))
