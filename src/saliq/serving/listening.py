"""The server's socket, which is opened before the model loads so that a taken port fails early."""

import socket
import sys

from saliq.core.errors import SettingsError

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 1 << 16:
        raise SettingsError(f"--port must be from 0 to 65535, not {port}.")
    if not host:
        raise SettingsError("--host is empty. Use 127.0.0.1, or 0.0.0.0 for every interface.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(f"Cannot listen on {host}, port {port}: {reason}.") from error
    # Connections inherit this. Without it, a token could wait for the one before to be confirmed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def drop_stalled_connections(listener: socket.socket, seconds: float) -> None:
    """Closing a connection waits until all is sent, which is never if the client does not read."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
