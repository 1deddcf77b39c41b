"""Nodes replace their brokers in turn."""

import time
from unittest.mock import AsyncMock, Mock

from tidings.node import broker_keeper


async def test_a_node_keeps_its_turn_while_waiting_appends_get_through(monkeypatch):
    monkeypatch.setattr(broker_keeper, "REST_S", 0.2)
    monkeypatch.setattr(broker_keeper, "head_answers", lambda _: True)
    monkeypatch.setattr(broker_keeper.brokers, "start", AsyncMock())
    times, presence = {}, AsyncMock()
    presence.update = lambda state, **_: times.update({state: time.monotonic()})
    presence.end_turn.side_effect = lambda: presence.update("ended")
    context = Mock(standing=Mock(drained=False))
    keeper = broker_keeper.BrokerKeeper(context, presence, AsyncMock(), AsyncMock(), False)
    keeper._is_running, keeper._stop, keeper._settings = lambda: True, AsyncMock(), Mock()

    await keeper._converge()

    presence.take_turn.assert_awaited_once()
    assert times["ended"] - times["ready"] > 0.19
