"""The socket that carries handshakes within a machine."""

import concurrent.futures
import queue
import signal
import socket
import sys
import time

import pytest

import trainkit
from tests.ranks import on_ranks
from trainkit import world
from trainkit.comm import unix_socket

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is Linux's")


def linked(on_offer=lambda offer: offer):
    """Two ends in threads. `on_offer` gets the listener's offer on its way to the other."""
    boxes = [queue.Queue(), queue.Queue()]

    def end(own):
        def swap(sent):
            boxes[1 - own].put(on_offer(sent) if own == 0 and len(sent) > 1 else sent)
            return boxes[own].get(timeout=10)

        return unix_socket.link(own == 0, swap, 100)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        return list(threads.map(end, range(2)))


def test_only_the_peer_with_the_secret_is_accepted_and_then_nobody():
    others, names = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(3)], []

    def connect_first(offer):
        names.append(unix_socket._name(offer))
        for other in others[:2]:
            other.connect(names[0])
        others[0].send(bytes(16))
        return offer

    listener, peer = linked(connect_first)
    peer.send(memoryview(b"hello"))
    listener.receive(room := memoryview(bytearray(5)))
    assert room == b"hello" and [other.recv(1) for other in others[:2]] == [b"", b""]
    with pytest.raises(ConnectionRefusedError):
        others[2].connect(names[0])
    peer.close()
    with pytest.raises(RuntimeError, match="closed by peer"):
        listener.receive(room)


def test_where_one_end_cannot_connect_neither_has_a_link():
    assert linked(lambda offer: bytes(len(offer))) == [None, None]


@on_ranks(3)
def test_ranks_of_one_machine_use_it_and_may_mix_it_with_gloo():
    group = world.group()
    assert sorted(group._links) == sorted({0, 1, 2} - {group.rank})
    links = dict(group._links)
    group._links = {peer: link for peer, link in links.items() if {peer, group.rank} != {0, 1}}
    try:
        assert trainkit.all_gather_object("x" * 3000 * group.rank) == ["", "x" * 3000, "x" * 6000]
    finally:
        group._links = links


@on_ranks(2)
def test_a_wait_that_a_handler_breaks_off_leaves_the_next_call_its_own_messages():
    def interrupt(*_):
        raise TimeoutError

    trainkit.barrier()
    if trainkit.init().is_main:
        before = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(TimeoutError):
            trainkit.all_gather_object("first")
        signal.signal(signal.SIGALRM, before)
    else:
        time.sleep(0.5)
        trainkit.all_gather_object("first")
    assert trainkit.all_gather_object("second") == ["second"] * 2
