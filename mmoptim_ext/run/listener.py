"""Records signals, and acknowledges them even while the training thread is stuck."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .data.workers import SIGNALS

STOPS = (signal.SIGTERM, signal.SIGINT)
_PATIENCE = 10  # seconds; a launcher repeats a signal sooner than that
_listening: list['Listener'] = []


class Listener:
    """`received` has the time of each signal, until `Signals` has served it."""

    def __init__(self) -> None:
        self.received: dict[int, float] = {}
        self._script_handlers: dict[int, Any] = {}
        self._script_wakeup = -1

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # Python runs a handler only between two lines of the main thread, but writes here at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        self._script_wakeup = signal.set_wakeup_fd(writer.fileno())
        self._script_handlers = {number: signal.signal(number, self._note) for number in SIGNALS}
        threading.Thread(target=self._answer, args=[reader], daemon=True).start()
        _listening.append(self)
        try:
            yield
        finally:
            self.stop()
            writer.shutdown(socket.SHUT_WR)
            writer.close()

    def stop(self) -> None:
        if self in _listening:
            _listening.remove(self)
            signal.set_wakeup_fd(self._script_wakeup)
            for number, handler in self._script_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def pass_on(self, number: int) -> None:
        """Call the handler that the script had set for this signal."""
        handler = self._script_handlers[number]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT and number in self.received:
            # torchrun passes on the Ctrl-C that the terminal may have sent to this process too.
            is_echo = 'TORCHELASTIC_RUN_ID' in os.environ and now < self.received[number] + 1
            if not is_echo:
                raise KeyboardInterrupt
        self.received.setdefault(number, now)

    def _answer(self, reader: socket.socket) -> None:
        """This does not use the log, whose lock a stuck thread may hold."""
        first = None
        with reader:
            while byte := reader.recv(1):
                number = byte[0]
                if number in STOPS and first is None:
                    first = time.monotonic()
                    again = f'Another, {_PATIENCE} s or more from now,'
                    again = 'Ctrl-C again' if number == signal.SIGINT else again
                    name = signal.Signals(number).name
                    _say(f'{name}: saving after this iteration. {again} stops at once.')
                elif number in STOPS and first and time.monotonic() >= first + _PATIENCE:
                    _say('Stopping without a new checkpoint. The earlier ones are intact.')
                    os._exit(128 + number)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        os.write(2, f'\n{message}\n'.encode())


def _stop_in_child() -> None:
    """A forked child, such as a pool's, must still be able to die."""
    for listener in _listening[::-1]:
        listener.stop()


if os.name == 'posix':
    os.register_at_fork(after_in_child=_stop_in_child)
