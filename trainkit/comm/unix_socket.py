"""Carries handshakes between two ranks of one machine, several times as fast as gloo, whose threads must wake first.

The socket's name is random, and only the network namespace of the rank that listens can reach it. Messages are
unpickled, so that rank accepts only a peer that knows a secret, which it has sent over gloo, and then stops listening.
"""

import contextlib
import secrets
import socket
import struct
from collections.abc import Callable

_NUMBER = struct.Struct("<Q")
_HALF = 16  # bytes of an offer: first the name, then the secret


class Link:
    """Sends and receives whole messages, on the calling thread."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._sent = self._expected = 0
        self._number = bytearray(_NUMBER.size)

    def send(self, message: memoryview) -> None:
        self._sent += 1
        try:
            self._socket.sendmsg([_NUMBER.pack(self._sent), message], (), socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise RuntimeError("Connection closed by peer") from None

    def receive(self, room: memoryview) -> None:
        """Wait for the next message. One whose wait a signal's handler has broken off is passed over."""
        self._expected += 1
        with contextlib.suppress(ConnectionError):
            while self._socket.recvmsg_into([self._number, room])[0]:
                if _NUMBER.unpack(self._number)[0] >= self._expected:
                    return
        raise RuntimeError("Connection closed by peer")

    def close(self) -> None:
        self._socket.close()


def link(listens: bool, swap: Callable[[bytes], bytes], longest: int) -> Link | None:
    """Connect to a peer that makes the same call, or else give None to both. `swap` trades bytes of equal length."""
    offer = secrets.token_bytes(2 * _HALF)
    with contextlib.ExitStack() as sockets:
        own = None
        with contextlib.suppress(OSError):  # this kind of socket is Linux's
            opened = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            opened.setblocking(False)
            if listens:
                opened.bind(_name(offer))
                opened.listen()
            if opened.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) > 1.5 * longest:  # or both might wait to send
                own = opened
        theirs = swap(offer)
        is_ready = own is not None and (listens or _connect(own, theirs))
        if swap(bytes([is_ready])) == b"\0" or not is_ready or own is None:
            return None
        return Link(_accept(own, offer) if listens else own.dup())


def _name(offer: bytes) -> str:
    return f"\0trainkit-{offer[:_HALF].hex()}"


def _connect(own: socket.socket, offer: bytes) -> bool:
    try:
        own.connect(_name(offer))
        own.send(offer[_HALF:])
    except OSError:
        return False
    return True


def _accept(listener: socket.socket, offer: bytes) -> socket.socket:
    """Take the connection that has sent the secret, which is waiting already, and close any other."""
    while True:
        connection, _ = listener.accept()
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            if secrets.compare_digest(connection.recv(_HALF), offer[_HALF:]):
                return connection
        connection.close()
