"""Handlers for sockets. A repeat sends nothing, and is given the reply that the own run got.

They sit under every client library, and above TLS: a socket that never connects never shakes hands.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import socket
import weakref
from dataclasses import dataclass, field
from typing import Any

from compile_magic.barrier.attempt import GO_ON, Attempt, Barrier, leaving_out
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.stand_ins import Rule
from compile_magic.compiler.captured import Position

_START_BYTES = 512
_HTTP_REQUEST = re.compile(rb"[A-Z]+ \S+ HTTP/1")
_EMPTY_REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}"


@dataclass
class _Exchange:
    """The start of what was sent, and all that came back before anything more was."""

    sent: bytes = b""
    reply: bytearray = field(default_factory=bytearray)
    is_whole: bool = True


def _port(address: Any) -> tuple[str, Any]:
    """The key for a peer: its port alone, since a host's address can change between look-ups."""
    return "port", address[1] if isinstance(address, tuple) else address


def _peer(connection: socket.socket) -> tuple[str, Any]:
    with contextlib.suppress(OSError):
        return _port(connection.getpeername())
    return _port(None)


_EXCHANGES: weakref.WeakKeyDictionary[socket.socket, _Exchange] = weakref.WeakKeyDictionary()


def _note_sent(
    own_run: OwnRun, _: Position, result: Any, connection: Any, data: Any, *__: Any
) -> None:
    if connection not in _EXCHANGES or _EXCHANGES[connection].reply:
        own_run.add(_peer(connection), exchange := _Exchange())
        _EXCHANGES[connection] = exchange
    exchange = _EXCHANGES[connection]
    exchange.sent = (exchange.sent + bytes(memoryview(data)[:_START_BYTES]))[:_START_BYTES]


def _note_received(own_run: OwnRun, at: Position, result: Any, connection: Any, *args: Any) -> None:
    if connection not in _EXCHANGES:
        _note_sent(own_run, at, None, connection, b"")
    data = result if isinstance(result, bytes) else memoryview(args[0]).cast("B")[:result]
    exchange = _EXCHANGES[connection]
    exchange.is_whole = exchange.is_whole and own_run.has_room(len(data))
    exchange.reply += data if exchange.is_whole else data[:1]


@dataclass
class _Conversation:
    peer: tuple[str, Any]
    sent: bytes = b""
    unread: memoryview | None = None
    """The rest of the reply; None until the step starts to read it."""


class _Conversations(weakref.WeakKeyDictionary[socket.socket, _Conversation]):
    def __init__(self, barrier: Barrier) -> None:
        super().__init__()
        self.last_peer = _port(None)
        """The peer of the latest ``connect``, since TLS moves a connection to a new socket."""
        self.inner: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        """The socket pairs that a repeat made, as an event loop does to wake itself."""

    def of(self, connection: socket.socket) -> _Conversation:
        if connection not in self:
            peer = _peer(connection)
            self[connection] = _Conversation(self.last_peer if peer[1] is None else peer)
        return self[connection]


def _pair(attempt: Attempt, /, *args: Any, **kwargs: Any) -> Any:
    attempt.barrier.tool(_Conversations).inner.update(pair := attempt.original(*args, **kwargs))
    return pair


def _look_up(attempt: Attempt, host: Any, port: Any, *_: Any, **__: Any) -> list[Any]:
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", ("127.0.0.1", port))]


def _connect(attempt: Attempt, connection: socket.socket, address: Any) -> int | None:
    attempt.leave_out(Effect.REQUEST)
    conversations = attempt.barrier.tool(_Conversations)
    conversations.last_peer = _port(address)
    conversations[connection] = _Conversation(_port(address))
    return 0 if attempt.original.__name__ == "connect_ex" else None


def _send(attempt: Attempt, connection: socket.socket, data: Any, *_: Any) -> Any:
    conversations, name = attempt.barrier.tool(_Conversations), attempt.original.__name__
    if connection in conversations.inner:
        return GO_ON
    attempt.leave_out(Effect.REQUEST)
    data = memoryview(b"".join(data) if name == "sendmsg" else data)
    conversation = conversations.of(connection)
    if conversation.unread is not None:
        conversation.sent, conversation.unread = b"", None
    conversation.sent = (conversation.sent + bytes(data[:_START_BYTES]))[:_START_BYTES]
    return None if name == "sendall" else data.nbytes


def _reply(attempt: Attempt, conversation: _Conversation) -> bytes | bytearray:
    """The reply to the own run's most alike request; for HTTP, only to one of the same method."""
    known: list[_Exchange] = attempt.barrier.own_run.answers.get(conversation.peer, [])
    sent, is_http = conversation.sent, _HTTP_REQUEST.match(conversation.sent)
    if is_http:
        known = [e for e in known if e.sent.partition(b" ")[0] == sent.partition(b" ")[0]]
    best = max(known, key=lambda e: len(os.path.commonprefix([e.sent, sent])), default=None)
    if best is None and is_http:
        return _EMPTY_REPLY
    if best is None or not best.is_whole:
        attempt.refuse(Effect.REQUEST)
    return best.reply


def _receive(attempt: Attempt, connection: socket.socket, first: Any = 1024, *more: Any) -> Any:
    conversations = attempt.barrier.tool(_Conversations)
    if connection in conversations.inner:
        return GO_ON
    attempt.leave_out(Effect.REQUEST)
    conversation = conversations.of(connection)
    if conversation.unread is None:
        if not conversation.sent and connection.gettimeout() == 0:
            raise BlockingIOError(errno.ENOTCONN, "")  # event loops and ssl both read early
        conversation.unread = memoryview(bytes(_reply(attempt, conversation)))
    size = first if isinstance(first, int) else (more and more[0]) or memoryview(first).nbytes
    data, conversation.unread = conversation.unread[:size], conversation.unread[size:]
    if isinstance(first, int):
        return bytes(data)
    memoryview(first).cast("B")[: len(data)] = data
    return len(data)


def _close(attempt: Attempt, connection: socket.socket, *_: Any) -> Any:
    """Keep the user's connections open. One that is garbage is closed without this handler."""
    is_inner = connection in attempt.barrier.tool(_Conversations).inner
    is_idle = _peer(connection)[1] is None and attempt.original.__name__ == "close"
    return GO_ON if is_inner or is_idle else None


def _unanswered(attempt: Attempt, /, *_: Any) -> None:
    attempt.refuse(Effect.REQUEST)


_SOCKETS = ("socket:socket", "ssl:SSLSocket")
OWN_RUN_RULES = (
    *(Rule(kind, "recv recv_into", _note_received) for kind in _SOCKETS),
    Rule("socket:socket", "send sendall", _note_sent),
    Rule("ssl:SSLSocket", "send", _note_sent),
)
RULES = (
    Rule("socket", "socketpair", _pair),
    Rule("socket", "getaddrinfo", _look_up),
    *(Rule(kind, "connect connect_ex", _connect) for kind in _SOCKETS),
    *(Rule(kind, "send sendall sendto sendmsg", _send) for kind in _SOCKETS),
    *(Rule(kind, "recv recv_into", _receive) for kind in _SOCKETS),
    *(Rule(kind, "close shutdown", _close) for kind in _SOCKETS),
    Rule("socket:socket", "accept recvfrom recvfrom_into recvmsg", _unanswered),
    Rule("socket:socket", "sendfile", leaving_out(Effect.REQUEST, 0)),
    Rule("ssl:SSLSocket", "write", _send),
)
