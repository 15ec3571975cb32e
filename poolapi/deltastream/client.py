"""A hub's end of a connection to the gateway. All of its subscriptions share it, and so share one heartbeat."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

from kubewire import limits
from kubewire.client.dial import Channel
from kubewire.client.http2 import ReceiveWindow
from kubewire.errors import ApiError, LinkError, WireError
from kubewire.runtime.program import printable
from kubewire.runtime.tasks import Signal, now
from poolapi.deltastream import protocol
from poolapi.deltastream.protocol import Cancel, Credit, End, Fetched, FromGateway, Hello, Message, OnChannel, Welcome

_MOST_QUEUED = limits.MIB
_UNUSED_SECONDS = 5.0


class SilenceError(LinkError):
    """The connection is open, and not even a heartbeat arrives."""


class EndedError(ApiError):
    """The gateway has refused or ended a subscription with an End message."""

    def __init__(self, end: End) -> None:
        super().__init__(end.code, end.reason, printable(end.message[:500]))
        self.floor = end.floor


class Subscription:
    """Queues the gateway's messages for one resource. The caller must close it."""

    def __init__(self, connection: GatewayConnection, channel: int, on_bytes: Callable[[int], None]) -> None:
        self._connection, self.channel, self._on_bytes = connection, channel, on_bytes
        self._queue: deque[tuple[FromGateway, int]] = deque()
        self.queued = 0
        self.answered = False
        """Whether the gateway has closed the channel by answering a Fetch."""
        self.arrived = Signal()

    def put(self, message: FromGateway, size: int) -> None:
        self._queue.append((message, size))
        self.queued += size
        self.answered = isinstance(message, Fetched)
        self._on_bytes(size)
        self.arrived.notify()

    async def next(self) -> FromGateway:
        """Waits for the next message. Raises LinkError, WireError or EndedError."""
        while not self._queue:
            if self._connection.failure:
                raise self._connection.failure
            await self.arrived.wait()
        message, size = self._queue.popleft()
        self.queued -= size
        self._connection.taken.notify()
        if isinstance(message, End):
            raise EndedError(message)
        return message

    def send(self, message: Message) -> None:
        self._connection.send(message)

    def close(self) -> None:
        self._connection.release(self)


class GatewayConnection:
    """A hub's connection to the gateway. It passes each message to its subscription, and gives the gateway credit."""

    def __init__(self, channel: Channel, beat_seconds: int, patience: float) -> None:
        """`patience` is how late a heartbeat may be. The caller must keep `run` running."""
        self._channel, self._longest_silence = channel, beat_seconds + patience
        self._subscriptions: dict[int, Subscription] = {}
        self._last_channel, self._used_at = 0, now()
        self.failure: LinkError | WireError | None = None
        self.taken = Signal()
        self.features: frozenset[str] | None = None
        """What the gateway offers, once its first message has come. One that sends no Welcome offers nothing."""
        self._greeted = Signal()
        self.mid_frame = False
        """Whether a message has only partly arrived. A large one can hold up those behind it for seconds."""
        self.narrowing = ""
        """The id of the last Narrow that was sent."""
        channel.write(protocol.PREFACE + protocol.encode(Hello(beat_seconds, takes_welcome=True)))

    async def offers(self, feature: str) -> bool:
        """A gateway that sends no Welcome may take until its first Beat to show that."""
        await self._greeted.until(lambda: self.features is not None or self.failure)
        return feature in (self.features or ())

    def subscribe(self, ask: Callable[[int], OnChannel], on_bytes: Callable[[int], None]) -> Subscription:
        """Opens a subscription. `ask` builds its first message, given the new channel's number."""
        number = self._last_channel = self._last_channel + 1
        self._subscriptions[number] = Subscription(self, number, on_bytes)
        self.send(ask(number))
        return self._subscriptions[number]

    def send(self, message: Message) -> None:
        self._channel.write(protocol.encode(message))

    def release(self, subscription: Subscription) -> None:
        if self._subscriptions.pop(subscription.channel, None):
            self._used_at = now()
            if not subscription.answered:
                self.send(Cancel(subscription.channel))
            self.taken.notify()

    async def run(self) -> None:
        """Receives messages, and returns when the connection has failed or is no longer used."""
        try:
            await self._receive()
        except TimeoutError:
            self.failure = SilenceError(f"{self._channel.endpoint}: it was silent for {self._longest_silence:g}s")
        except WireError as error:
            self.failure = WireError(f"{self._channel.endpoint}: {error}")
        except LinkError as error:
            # Under TLS 1.3 a client learns only now, by a close or a reset, that its certificate did not pass.
            hint = "; does its --client-ca-file cover this node's certificate?"
            self.failure = error if self._channel.received else LinkError(f"{error}{hint}")
        finally:
            self.failure = self.failure or self._channel.failure("the connection was closed")
            self._channel.close()
            self._greeted.notify()
            for subscription in self._subscriptions.values():
                subscription.arrived.notify()

    async def _receive(self) -> None:
        decoder: protocol.Decoder[FromGateway] = protocol.Decoder(FromGateway)
        # The smallest window is below HTTP/2's: the gateway's bytes delay the heartbeat to the apiserver, and do not
        # show that the apiserver is up.
        window, credit = ReceiveWindow(now(), protocol.FIRST_CREDIT), protocol.FIRST_CREDIT
        while self._subscriptions or now() - self._used_at < _UNUSED_SECONDS:
            await self.taken.until(lambda: sum(each.queued for each in self._subscriptions.values()) < _MOST_QUEUED)
            async with asyncio.timeout(self._longest_silence):
                data = await self._channel.read()
            if not data:
                raise self._channel.failure("it closed the connection")
            for message, size in decoder.feed(data):
                if self.features is None:
                    self.features = frozenset(message.features if isinstance(message, Welcome) else ())
                    self._greeted.notify()
                if isinstance(message, OnChannel) and (subscription := self._subscriptions.get(message.channel)):
                    subscription.put(message, size)
            self.mid_frame = bool(decoder.buffered)
            window.record(len(data), now())
            credit = max(credit - len(data), 0)
            if credit <= window.size // 2:
                self.send(Credit(window.size - credit))
                credit = window.size
