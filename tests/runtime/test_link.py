import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.protocol.errors import InvalidError, UnavailableError
from tidings.protocol.frames import LINK_VERSION, Done, Fence, Hello, More, encode_frame
from tidings.runtime.dialer import Dialer
from tidings.runtime.link import PREFIX, Link, SilenceError


class Transport:
    closing = False

    def writelines(self, parts):
        pass

    def is_closing(self):
        return self.closing

    def abort(self):
        self.closing = True

    close = abort


def wire(frame, body=b""):
    head = encode_frame(frame)
    return PREFIX.pack(len(head), len(body), 1) + head + body


def receive(stream, cuts):
    """Feed two connections by turns, since they share a buffer. Returns what each heard."""

    async def run():
        heard, links = ([], []), []
        for frames in heard:
            links.append(Link("test", lambda *a, to=frames: to.append((a[2], bytes(a[3]))), "me"))
            links[-1].connection_made(Transport())
        at = [0, 0]
        for turn in range(2 * len(stream)):
            side = turn % 2
            if at == [len(stream)] * 2:
                break
            if at[side] < len(stream):
                buffer = links[side].get_buffer(-1)
                size = min(len(buffer), cuts[turn % len(cuts)], len(stream) - at[side])
                buffer[:size] = stream[at[side] : at[side] + size]
                links[side].buffer_updated(size)
                at[side] = len(stream) if links[side]._transport.closing else at[side] + size
        return heard

    return asyncio.run(run())


HELLO = wire(Hello(LINK_VERSION, "me"))


@settings(deadline=None)
@given(
    st.lists(st.sampled_from([0, 1, 100, 32_700, 32_800, 70_000]), max_size=6),
    st.lists(st.sampled_from([1, 7, 16, 4096, 1 << 20]), min_size=1, max_size=5),
)
def test_frames_arrive_whole_however_the_stream_is_cut(sizes, cuts):
    sent = [(Fence(n), bytes([n]) * size) for n, size in enumerate(sizes)]
    stream = HELLO + b"".join(wire(*pair) for pair in sent)
    assert receive(stream, [*cuts, 5000, 3]) == (sent, sent)


@settings(deadline=None)
@given(st.binary(max_size=200), st.booleans())
def test_garbage_is_never_a_frame(garbage, framed):
    if framed:
        garbage = PREFIX.pack(len(garbage), 0, 1) + garbage
    assert receive(garbage + wire(Done()), [1 << 20]) == ([], [])


async def test_calls_end_with_a_reply_a_timeout_or_a_lost_connection():
    def answer(link, call, frame, body):
        if frame == Fence(1):
            link.reply(call, Done(), [body, b"!"])
        elif frame == Fence(3):
            link.close()

    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Link("caller", answer, "me"), "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    dialer = Dialer()
    with pytest.raises(UnavailableError, match="process another has left"):
        await dialer.link(f"127.0.0.1:{port}", "another")
    _, newer = await loop.create_connection(lambda: Link("server"), "127.0.0.1", port)
    with pytest.raises(InvalidError, match="link version"):
        await newer.call(Hello(LINK_VERSION + 1, "me"), 30)

    link = await dialer.link(f"127.0.0.1:{port}", "me")
    assert await link.call(Fence(1), 30, [b"x" * 100_000]) == (Done(), b"x" * 100_000 + b"!")
    with pytest.raises(SilenceError):
        await link.call(Fence(2), 0.01)
    with pytest.raises(UnavailableError, match="was lost"):
        await link.call(Fence(3), 30)
    assert await dialer.link(f"127.0.0.1:{port}", "me") is not link
    await dialer.close()
    server.close()


async def test_the_frames_of_one_turn_keep_their_order_and_outlive_a_close():
    sent = [bytes([n]) * size for n, size in enumerate([1, 2, 30_000, 30_000, 70_000, 3, 4])]

    def answer(link, call, frame, body):
        for piece in sent:
            link.reply(call, More(), [piece])
        link.reply(call, Done())
        link.close()

    loop, heard, dialer = asyncio.get_running_loop(), [], Dialer()
    server = await loop.create_server(lambda: Link("caller", answer, "me"), "127.0.0.1", 0)
    link = await dialer.link(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "me")
    reply, _ = await link.call(Fence(1), 30, on_more=lambda body: heard.append(bytes(body)))
    assert (reply, heard) == (Done(), sent)
    await dialer.close()
    server.close()
