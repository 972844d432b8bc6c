"""Who is let in, what they may read, what shows on the wire, and what bad input does to a node."""

import contextlib
import random
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq
from msgspec.structs import replace

import streamq
from streamq.client.connection.link import Link
from streamq.net import access, tunnel
from streamq.net import frames as f
from streamq.net.bulk import BulkConnection
from streamq.net.excerpts import ExcerptView
from streamq.net.handshake import HELLO, OFFER_BYTES, Handshake
from streamq.net.records import LENGTH
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from tests import support
from tests.cluster.rig import BULK_PORT, PORT, TOKEN, KiB, MiB, checked
from tests.support import fill, payload

KEY = access.key_of(TOKEN)
BULK_KEY = access.bulk_key(KEY)
PATIENCE_S = 30
SO_RCVBUFFORCE, ETH_P_ALL = 33, 3


class Control:
    """A control connection that has the token, and says whatever a test gives it."""

    def __init__(self, cluster, greeting):
        with cluster.hosts[3].entered():
            self.socket = tunnel.dial(cluster.address, KEY, PATIENCE_S, PATIENCE_S)
        self.socket.settimeout(PATIENCE_S)
        self.socket.sendall(greeting)
        self._file = self.socket.makefile("rb")
        assert self._file.read(p.GREETING.size) == p.greeting()

    def next(self):
        (length,) = LENGTH.unpack(self._file.read(LENGTH.size))
        message = msgspec.msgpack.decode(self._file.read(length), type=p.Notice | m.Joined | m.Size)
        return self.next() if isinstance(message, m.Size) else message  # a store may be told that at any time

    def ask(self, request):
        self.socket.sendall(request if isinstance(request, bytes) else p.frame(request))
        return self.next()

    def close(self):
        self._file.close()
        self.socket.close()


class Peer:
    """The host with no store, speaking both protocols by hand."""

    def __init__(self, cluster, resources):
        self._cluster, self._resources = cluster, resources

    def control(self, greeting=None):
        return self._resources.enter_context(contextlib.closing(Control(self._cluster, greeting or p.greeting())))

    def client(self):
        control = self.control()
        control.network = control.next().network
        return control

    def holder(self, stream, keys, fields):
        return self.client().ask(p.Get(1, stream.name, keys, fields)).holders[0]

    def address(self, holder=None):
        return (holder and holder.host) or self._cluster.hosts[0].ip, holder.port if holder else BULK_PORT

    def socket(self, address):
        with self._cluster.hosts[3].entered():
            return self._resources.enter_context(socket.create_connection(address, PATIENCE_S))

    def connection(self, holder=None, key=BULK_KEY):
        with self._cluster.hosts[3].entered():
            connection = BulkConnection(self.address(holder), key, PATIENCE_S)
        self._resources.enter_context(connection.socket)
        return connection

    def opened(self, holder):
        (connection := self.connection(holder)).send(f.Open(holder.grant, holder.seal, inline=False))
        return connection, connection.expect(f.Opened)


@pytest.fixture
def peer(shared):
    with contextlib.ExitStack() as resources:
        yield Peer(shared, resources)


@pytest.fixture
async def table(shared):
    """One unit of three rows and two fields, on a store. It must still be readable after the test."""
    writer, reader = await shared.streams(shared.hosts[1], shared.hosts[3], keep=True)
    keys = ["k0", "k1", "k2"]
    await writer.put_many(keys, {"x": [payload(key, 256 * KiB) for key in keys], "other": [payload("other")] * 3})
    yield writer
    assert checked(await reader.get(keys)) == keys
    assert await shared.counter("lost_units") == 0


def rest_of(sock):
    """What comes until the other side hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := sock.recv(1 << 16):
            data += more
    return data


def framed(body):
    return LENGTH.pack(len(body)) + body


@pytest.mark.parametrize("host", [1, 3], ids=["beside-a-store", "elsewhere"])
async def test_a_client_needs_the_token(shared, monkeypatch, host):
    monkeypatch.delenv("STREAMQ_TOKEN", raising=False)
    with pytest.raises(streamq.AuthError, match="the token is wrong") as caught:
        await shared.connect(shared.hosts[host], token="guess")
    assert "guess" not in str(caught.value)
    with pytest.raises(streamq.AuthError, match="needs its token"):
        await shared.connect(shared.hosts[host], token=None)


async def test_a_store_needs_the_token_and_so_does_a_listener(shared, monkeypatch):
    monkeypatch.delenv("STREAMQ_TOKEN", raising=False)
    for options in ({"listen": "tcp://127.0.0.1:0"}, {"join": shared.address}):
        with pytest.raises(streamq.UsageError, match="TCP needs a token"):
            await shared.embed(shared.hosts[3], token=None, **options)
    with pytest.raises(streamq.AuthError, match="the token is wrong"):
        await shared.embed(shared.hosts[3], join=shared.address, token="guess")
    assert len(await shared.counter("nodes")) == 3


@pytest.mark.parametrize("mechanism", ["null", "plain", "curve"])
async def test_the_control_port_admits_only_the_clients_own_key(shared, mechanism):
    """CURVE alone would admit anybody who has the catalog's public key."""
    with shared.hosts[3].entered(), zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.reconnect_ivl = 0, -1
        if mechanism == "plain":
            dealer.plain_username = dealer.plain_password = b"streamq"
        if mechanism == "curve":
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
            dealer.curve_serverkey = access.curve_pair(KEY, b"server")[0]
        with dealer.get_monitor_socket() as events:
            dealer.connect(shared.address)
            with pytest.raises(streamq.AuthError):
                tunnel._await_handshake(events, shared.address, PATIENCE_S)
            dealer.disable_monitor()


async def test_a_grant_is_no_use_without_the_token(peer, table):
    holder = peer.holder(table, ["k0"], ["other"])
    with pytest.raises(streamq.AuthError):
        peer.connection(holder, access.bulk_key(access.key_of("guess")))
    first, second = peer.socket(peer.address(holder)), peer.socket(peer.address(holder))
    handshake, theirs = Handshake(b"reader", BULK_KEY, True), first.recv(64)[len(HELLO) :]
    second.recv(64)
    for sock in (first, second):  # the second replays the first
        sock.sendall(handshake.offer + handshake.proof(theirs))
        sock.shutdown(socket.SHUT_WR)
    assert handshake.finish(first, theirs, rest_of(first))
    assert rest_of(second).strip(b"\0") == b""


async def test_a_reader_tells_nothing_to_a_holder_without_the_token(shared):
    def reflect():
        with listener.accept()[0] as sock:
            sock.sendall(HELLO + bytes(OFFER_BYTES))
            sock.sendall(sock.recv(OFFER_BYTES + access.SEAL_BYTES, socket.MSG_WAITALL)[OFFER_BYTES:])
            return rest_of(sock)

    with shared.hosts[3].entered(), socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        heard = pool.submit(reflect)
        with pytest.raises(streamq.AuthError, match="another token"):
            BulkConnection(listener.getsockname(), BULK_KEY, PATIENCE_S)
        assert heard.result() == b""


async def test_a_reader_gets_only_the_rows_and_fields_of_its_grant(peer, table):
    holder = peer.holder(table, ["k1"], ["x"])
    connection, opened = peer.opened(holder)
    view = ExcerptView(opened, 0)
    start, end = max(map(view.span, range(len(view.layout.columns))), key=lambda span: span[1] - span[0])
    assert b"other" not in msgspec.msgpack.encode(opened)
    connection.send(f.Pull([(0, start, end - start)]))
    connection.expect(f.Ready)
    connection.fill(deque([memoryview(row := bytearray(end - start))]))
    assert row == payload("k1", 256 * KiB).numpy().tobytes()
    outside = [(0, start - 1, 1), (0, end, 1), (0, start, end - start + 1), (0, 0, 64), (1, start, 1), (0, 1 << 62, 1)]
    for messages in [*([f.Pull([(0, start, 8), each])] for each in outside), [f.Done(), f.Pull([(0, start, 8)])]]:
        connection, _ = peer.opened(holder)
        for message in messages:
            connection.send(message)
        with pytest.raises(streamq.AuthError, match="not granted"):
            connection.expect(f.Ready)
        assert rest_of(connection.socket) == b""


async def test_a_grant_cannot_be_widened_or_shown_to_another_node(peer, table):
    holder = peer.holder(table, ["k1"], ["x"])
    grant = f.decode_grant(holder.grant)
    whole = msgspec.msgpack.encode(replace(grant, excerpts=[f.Excerpt(grant.excerpts[0].unit)]))
    for misused in (
        replace(holder, grant=whole),
        replace(holder, grant=whole, seal=access.seal(BULK_KEY, whole)),
        replace(holder, seal=b""),
        replace(holder, host="", port=BULK_PORT),
    ):
        with pytest.raises(streamq.AuthError, match="not for this node"):
            peer.opened(misused)


async def test_a_grant_ends_with_its_sample(shared, peer):
    (writer,) = await shared.streams(shared.hosts[2], keep=True)
    client = peer.client()
    (holder,) = client.ask(p.Get(1, writer.name, await fill(writer, 1), ["x"])).holders
    client.socket.sendall(p.frame(p.Release(1)))
    client.ask(p.Delete(2, writer.name, ["k0"]))
    await fill(writer, 1, prefix="next")
    with pytest.raises(streamq.SampleLost):
        peer.opened(holder)
    await writer.delete(["next0"])


async def test_a_writer_fills_only_the_space_that_it_was_granted(peer, table):
    ours, theirs = peer.client(), peer.client()
    offset, _ = ours.ask(p.Reserve(1, table.name, KiB, ["new"], True, False)).value
    for writer, at, nbytes in (
        (b"nobody", offset, KiB),
        (theirs.network.writer, offset, KiB),
        (ours.network.writer, offset, KiB + 1),
        (ours.network.writer, offset + KiB, 64),
    ):
        (connection := peer.connection()).send(f.Push(writer, at, nbytes))
        with pytest.raises(streamq.AuthError):
            connection.expect(f.Ready)
    for client, nbytes, carried in ((theirs, KiB, KiB), (ours, KiB, 2 * KiB)):
        commit = p.Commit(2, table.name, offset, nbytes, b"", ["new"], None, None, True, unit=bytes(carried))
        assert isinstance(client.ask(commit).error(), streamq.ProtocolError)


MALFORMED = {
    "empty": framed(b""),
    "noise": framed(random.Random(0).randbytes(999)),
    "too-long": LENGTH.pack(p.MESSAGE_BYTES_MAX + 1),
    "unknown": framed(msgspec.msgpack.encode(["Nonsense", 1])),
    "deep": framed(b"\x95\xa4Done\xc2" + b"\x91" * 100_000),
    "negative": framed(msgspec.msgpack.encode(["Pull", [[0, -8, 8]]])),
    "cut-short": framed(p.frame(f.Open(bytes(99), bytes(32)))[LENGTH.size : 40]),
}


async def test_a_malformed_frame_gets_an_error_and_harms_nobody_else(peer, table):
    holder = peer.holder(table, ["k1"], ["x"])
    for name, frame in MALFORMED.items():
        assert isinstance(peer.client().ask(frame).error(), streamq.ProtocolError), name
        for connection in (peer.connection(), peer.opened(holder)[0]):
            connection.records.send(deque([memoryview(frame)]))
            with pytest.raises(streamq.ProtocolError, match="bulk frame"):
                connection.expect(f.Ready)


async def test_a_peer_that_speaks_out_of_turn_or_another_version_is_told(peer, table):
    for magic in (p.MAGIC, m.GREETING[:4]):
        assert "install the same streamq" in peer.control(p.GREETING.pack(magic, p.VERSION + 1)).next().message
    assert "does not speak" in peer.control(b"GET / HTTP/1.1\r\n").next().message
    assert "must join first" in peer.control(m.GREETING).ask(m.Left(1)).message
    assert "malformed" in peer.control(m.GREETING).ask(MALFORMED["noise"]).message


async def test_a_store_that_sends_a_malformed_frame_is_put_out_and_no_other(shared, peer, table):
    store = peer.control(m.GREETING)
    assert isinstance(
        store.ask(m.Join("odd", m.BulkAddress("127.0.0.1", 1, b""), m.Report(0, 0, {}), None, None)), m.Joined
    )
    assert "malformed" in store.ask(MALFORMED["noise"]).message
    assert await shared.counter("absent_nodes") == ["odd"]
    await support.eventually(lambda: "it sent a message that the catalog refused" in shared.nodes[0].log.read_text())


async def test_a_refused_client_of_a_store_leaves_no_unit_there(shared):
    (stream,) = await shared.streams(host := shared.hosts[2])
    endpoint = (await shared.connect(host))._channel.link.endpoint
    with host.entered(), contextlib.closing(Link(endpoint)) as link:
        link.socket.settimeout(PATIENCE_S)
        link.send(p.Reserve(1, stream.name, KiB, ["k"], True, False))
        offset, _ = link.receive()[0].value
        link.send(p.Want(True), p.Commit(2, stream.name, offset, KiB, b"", ["k"], None, None, True))
        with pytest.raises(streamq.ProtocolError, match="has no consumer"):
            link.receive()
        await shared.until("nodes", host.name, "clients", equals=3)  # or an old report would pass for the next
    await shared.until("nodes", host.name, "clients", equals=2)
    await shared.until("nodes", host.name, "memory", "used_bytes", equals=0)


async def test_bytes_from_one_who_has_no_token_get_nothing(shared, peer, table):
    request = p.greeting() + p.frame(p.Stats(1))
    unversioned = b"\x01\x00" + bytes([len(request) + 1, 0]) + request  # ZeroMQ's first protocol, which has no CURVE
    for port in (PORT, BULK_PORT):
        peer.socket((shared.hosts[0].ip, port))  # one that stays silent holds up nobody
        for data in (b"", b"\xff", request, unversioned, random.Random(port).randbytes(4096)):
            (sock := peer.socket((shared.hosts[0].ip, port))).sendall(data)
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_WR)
            assert len(answer := rest_of(sock)) <= 80 and p.MAGIC not in answer


async def test_a_bulk_connection_that_never_proves_itself_is_closed(cluster):
    await cluster.start(0, node_timeout=1)
    with contextlib.ExitStack() as resources:
        assert rest_of(Peer(cluster, resources).socket((cluster.hosts[0].ip, BULK_PORT))).startswith(HELLO)


def captured(tap):
    packets = []
    with contextlib.suppress(BlockingIOError):
        while True:
            packets.append(tap.recv(1 << 18, socket.MSG_DONTWAIT))
    return b"".join(packets)


@pytest.mark.parametrize("without", [(), (0,), (0, 1)], ids=["by-default", "one-node-without", "both-without"])
async def test_the_wire_shows_no_secret_key_or_tag_and_payload_only_if_both_ends_say_so(cluster, without):
    with contextlib.ExitStack() as resources:
        taps = []
        for host in cluster.hosts[:2]:
            with host.entered():
                taps.append(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)))
            resources.enter_context(taps[-1]).setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 * MiB)
        own, store = ("false" if index in without else None for index in range(2))
        nodes = await cluster.start(1, catalog={"encrypt": own}, encrypt=store)
        streams = await cluster.streams(cluster.hosts[1], cluster.hosts[3], keep=True, replicas=2)
        for index, stream in enumerate(streams):
            await stream.put(f"private-key-{index}", {"x": "a value"}, tags={"tag": "private tag"})
            assert (await streams[1 - index].get([f"private-key-{index}"]))["x"] == ["a value"]
        with pytest.raises(streamq.AuthError):
            await cluster.connect(cluster.hosts[3], token=f"{TOKEN}!")
        (lone,) = await cluster.streams(cluster.hosts[1], keep=True)
        await lone.put("private-key", {"x": "a value"})  # which crosses for a checkpoint, and then for a drain
        await (await cluster.connect(cluster.hosts[0])).checkpoint(cluster.directory / "checkpoint")
        nodes[1].process.terminate()
        assert await nodes[1].ended() == 0
        wire = captured(taps[0]) + (at_store := captured(taps[1]))
    assert b"CURVE" in wire and b"private" not in wire
    assert (b"a value" in at_store) == (len(without) == 2) and (without or b"a value" not in wire)
    shown = [wire, repr(await cluster.stats()).encode(), *(node.log.read_bytes() for node in nodes)]
    curve_keys = [access.curve_pair(KEY, side)[1] for side in (b"client", b"server")]
    for secret in (TOKEN.encode(), KEY, BULK_KEY, *curve_keys, *map(zmq.utils.z85.decode, curve_keys)):
        for form in (secret, secret.hex().encode(), repr(secret)[2:-1].encode()):
            assert not any(form in text for text in shown)


async def test_a_grant_ends_when_its_node_joins_again(cluster):
    head, _ = await cluster.start(1, bulk_port=BULK_PORT)
    (writer,) = await cluster.streams(cluster.hosts[1], name="s", keep=True)
    with contextlib.ExitStack() as resources:
        peer = Peer(cluster, resources)
        holder = peer.holder(writer, await fill(writer, 1), ["x"])
        await head.restart()
        await support.eventually(lambda: cluster.counter("nodes", cluster.hosts[1].name))
        await fill((await cluster.streams(cluster.hosts[1]))[0], 1)  # it takes the old unit's number
        with pytest.raises(streamq.AuthError, match="before it rejoined"):
            peer.opened(holder)
