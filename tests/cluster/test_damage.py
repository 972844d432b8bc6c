"""Bits that flip on a bulk connection give the right bytes, or an error."""

import contextlib
import itertools
import socket
import threading
from collections import deque
from random import Random

import pytest
import torch

import streamq
from streamq.net import cipher, records
from streamq.net.access import SEAL_BYTES
from streamq.net.frames import hang_up
from streamq.net.handshake import HELLO, OFFER_BYTES, Handshake
from tests.cluster.rig import BULK_PORT, KiB, MiB, checked
from tests.support import fill

PROXY_PORT = 7702
BOTH_WAYS = pytest.mark.parametrize("encrypt", [True, False], ids=["encrypted", "checksum"])


class Proxy:
    """Stands before a node's bulk port. Each of `flips` is a direction and an offset, for one new connection."""

    def __init__(self, host, resources):
        self.flips, self.flipped, self._sockets, self._host = iter(()), 0, [], host
        with host.entered():
            self._listener = socket.create_server((host.ip, PROXY_PORT))
            threading.Thread(target=self._accept, daemon=True).start()
        host.tool("nft", f"add table ip proxy; add chain ip proxy in {{ type nat hook prerouting priority -100; }}; "
                  f"add rule ip proxy in tcp dport {BULK_PORT} redirect to {PROXY_PORT}")  # fmt: skip
        resources.callback(hang_up, self._listener)
        resources.callback(self.damage, ())

    def damage(self, flips):
        self.flips, self.flipped = iter(flips), 0
        while self._sockets:
            hang_up(self._sockets.pop())

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection((self._host.ip, BULK_PORT))
                self._sockets += near, far
                way, offset = next(self.flips, (None, 0))
                for name, source, sink in (("up", near, far), ("down", far, near)):
                    arguments = source, sink, offset if name == way else -1
                    threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, source, sink, offset):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if 0 <= offset < len(data):
                    data[offset] ^= 1
                    self.flipped += 1
                offset -= len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@BOTH_WAYS
async def test_a_flipped_bit_is_never_returned_or_stored(cluster, encrypt):
    head, store, _, bare = cluster.hosts
    await cluster.start(1, encrypt=encrypt, catalog={"data_dir": True})
    own, remote = await cluster.streams(head, bare, keep=True, durable=True)
    up, down = OFFER_BYTES + SEAL_BYTES, len(HELLO) + OFFER_BYTES + SEAL_BYTES  # where the records begin
    with contextlib.ExitStack() as resources:
        proxy = Proxy(head, resources)
        small, large = await fill(own, 2, KiB, "small"), await fill(own, 2, MiB, "large")
        places = [("up", at) for at in (0, 9, up - 1, up, up + 2, up + 5, up + 30)]
        places += [("down", at) for at in (0, len(HELLO), 20, down - 1, down + 2, down + 30, down + KiB)]
        for keys, place in [*itertools.product((small, large), places), (large, ("down", MiB + MiB // 2))]:
            proxy.damage([place])
            assert checked(await remote.get(keys)) == keys and proxy.flipped == 1, place

        proxy.damage(itertools.repeat(("down", 600 * KiB)))  # no connection lasts, but each brings something
        assert checked(await remote.get(huge := await fill(own, 1, 3 * MiB + 8, "huge"))) == huge and proxy.flipped > 4
        assert checked(await remote.get(large[:1])) == large[:1]  # it would come with its head, which cannot resume

        for index, place in enumerate([("up", up + 20), ("up", 900 * KiB), ("down", down + 9)]):
            proxy.damage([place])
            keys = await fill(remote, 1, MiB, f"pushed{index}")
            assert checked(await own.get(keys)) == keys and proxy.flipped == 1, place

        proxy.damage([("down", 900 * KiB)])
        writer, reader = await cluster.streams(head, store, keep=True, replicas=2)
        batch = await reader.get(keys := await fill(writer, 1, MiB))
        assert checked(batch) == keys and batch.paths[0].path == "shm" and proxy.flipped == 1

        proxy.damage(itertools.repeat(("down", 10 * KiB)))
        with pytest.raises(streamq.PathError, match="damaged on the network"):
            await remote.get(large, into=(slot := torch.zeros(3 * MiB, dtype=torch.uint8)))
        assert not slot[: 2 * MiB].any()
        proxy.damage(itertools.repeat(("up", 10 * KiB)))
        with pytest.raises(streamq.PathError):
            await fill(remote, 1, MiB, "refused")
        with pytest.raises(streamq.SampleNotFound):
            await own.get(["refused0"])


@contextlib.contextmanager
def connected(encrypt=True):
    sockets, sides = socket.socketpair(), [Handshake(side, b"key", encrypt) for side in (b"holder", b"reader")]
    with sockets[0], sockets[1]:
        pairs = zip(sockets, sides, sides[::-1], strict=True)
        yield sockets, [ours.finish(sock, theirs.offer, theirs.proof(ours.offer)) for sock, ours, theirs in pairs]


@BOTH_WAYS
def test_views_of_any_sizes_arrive_whole_through_many_changes_of_key(encrypt, monkeypatch):
    monkeypatch.setattr(cipher, "_RECORDS_PER_KEY", 3)
    chance = Random(0)

    def cut(memory):
        views = deque()
        while memory:
            size = chance.choice([0, 1, 999, 32 * KiB - 1, 32 * KiB, 256 * KiB, 512 * KiB, 512 * KiB + 1])
            views.append(memory[:size])
            memory = memory[size:]
        return views

    sent, received = chance.randbytes(8 * MiB), bytearray(8 * MiB)
    outward, inward = cut(memoryview(sent)), cut(memoryview(received))
    with connected(encrypt) as (_, (holder, reader)):
        while inward:
            holder.send(outward, socket.MSG_DONTWAIT)
            reader.receive(inward, socket.MSG_DONTWAIT)
    assert received == sent


@pytest.mark.parametrize("misuse", ["repeated", "reflected", "on another connection"])
def test_a_record_is_good_once_in_one_direction_of_one_connection(misuse):
    with connected() as (sockets, (holder, reader)), connected() as (others, (_, stranger)):
        holder.send(deque([memoryview(b"12345678")]))
        sockets[0].sendall(record := sockets[1].recv(KiB))
        assert reader.receive(deque([memoryview(got := bytearray(8))])) and got == b"12345678"
        ways = {"repeated": (sockets[0], reader), "reflected": (sockets[1], holder)}
        sock, receiver = ways.get(misuse, (others[0], stranger))
        sock.sendall(record)
        with pytest.raises(records.Garbled):
            receiver.receive(deque([memoryview(bytearray(8))]))


def test_a_frame_keeps_its_bytes_while_any_view_of_it_lasts_and_then_its_memory_is_used_again():
    def carry(data):
        views = deque([memoryview(records.LENGTH.pack(len(data)) + data)])
        while (frame := reader.receive_frame(len(data), socket.MSG_DONTWAIT)) is None:
            holder.send(views, socket.MSG_DONTWAIT)
        return frame

    with connected() as (_, (holder, reader)):
        sent = [Random(size).randbytes(size) for size in (0, 100 * KiB, 100 * KiB + 1, MiB, MiB + 1, 5 * MiB)]
        assert [carry(data)[1:] for data in sent] == [data[1:] for data in sent]
        records._blocks.clear()
        assert all(carry(sent[3]) == sent[3] for _ in range(4)) and len(records._blocks) == 2
