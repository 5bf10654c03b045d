"""Redis behind one address, as a Kubernetes Service or a managed host presents it."""

import socket
from contextlib import suppress
from threading import Thread

from tests.processes import eventually


def replica_of(cluster, primary, *options):
    primary.client.config_set("repl-diskless-sync-delay", 0)
    replica = cluster.redis(*options)
    replica.client.replicaof("127.0.0.1", primary.port)
    eventually(lambda: replica.client.info().get("master_link_status") == "up")
    eventually(lambda: not replica.client.info()["aof_rewrite_in_progress"])
    return replica


class Address:
    """New connections go to `primary`. Open ones stay where they are."""

    def __init__(self, primary):
        self.primary, self.drop_admissions = primary, False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        Thread(target=self._accept, daemon=True).start()

    def fail_over(self, replica):
        old = self.primary
        old.client.execute_command("FAILOVER", "TO", "127.0.0.1", replica.port)
        eventually(lambda: replica.client.info()["role"] == "master")
        eventually(lambda: old.client.info()["master_failover_state"] == "no-failover")
        self.primary = replica

    def _accept(self):
        while True:
            Thread(target=self._join, args=[self._listener.accept()[0]], daemon=True).start()

    def _join(self, client):
        address = "127.0.0.1", self.primary.port
        with suppress(OSError), client, socket.create_connection(address) as server:
            Thread(target=self._copy, args=[client, server, False], daemon=True).start()
            self._copy(server, client, True)

    def _copy(self, source, sink, replies):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if replies and self.drop_admissions and data.endswith(b"queued\r\n"):
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
