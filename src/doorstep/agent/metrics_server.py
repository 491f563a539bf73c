"""Serves /metrics from a thread. Until the first scrape it costs a socket, and none of the libraries."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from doorstep.agent.loop import Agent

LOG = logging.getLogger(__name__)
_BIND_AGAIN_SECONDS = 30.0
_CLIENT_SECONDS = 3.0


def serve(address: tuple[str, int], agent: "Agent") -> None:
    @cache
    def answerer() -> Callable[[socket.socket], None]:
        from doorstep.agent.metrics import Metrics

        return Metrics(agent).answer

    def answer_forever() -> None:
        listener = _listen(address)
        while True:
            try:
                with listener.accept()[0] as connection:
                    connection.settimeout(_CLIENT_SECONDS)
                    answerer()(connection)
            except OSError as error:
                LOG.debug("a metrics client left: %s", error)
                time.sleep(0.05)
            except Exception:
                LOG.exception("a scrape failed")

    threading.Thread(target=answer_forever, name="metrics", daemon=True).start()


def _listen(address: tuple[str, int]) -> socket.socket:
    """Guests matter more than metrics, so a port that is taken is only waited for."""
    warned = False
    while True:
        try:
            return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        except (OSError, TypeError) as error:
            if not warned:
                LOG.warning("no metrics until [doorstep] metrics_listen can be used: %s", error)
            warned = True
            time.sleep(_BIND_AGAIN_SECONDS)
