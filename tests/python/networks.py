"""Stand-ins, on loopback, for what lies between a client and a server."""

import contextlib
import socket
import threading
import time


def endpoint(address):
    host, port = address.removeprefix("http://").rsplit(":", 1)
    return host.strip("[]"), int(port)


def _in_background(function, *arguments):
    def until_closed():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=until_closed, daemon=True).start()


@contextlib.contextmanager
def _listening(serve):
    def accept():
        while True:
            _in_background(serve, listener.accept()[0])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _in_background(accept)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def _join(near, address, pace=lambda _: None):
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(16384):
                pace(len(data))
                sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)

    with near, socket.create_connection(endpoint(address)) as far:
        _in_background(pump, far, near)
        pump(near, far)


def slow_link(address, bytes_a_second):
    """All connections and both directions share the rate."""
    lock = threading.Lock()

    def pace(size):
        with lock:
            time.sleep(size / bytes_a_second)
        time.sleep(0.0001)

    return _listening(lambda near: _join(near, address, pace))


def http_proxy(address, asked):
    """Joins every CONNECT to `address`, and lists what was asked for."""

    def serve(near):
        asked.append(near.recv(4096).split()[1].decode())
        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        _join(near, address)

    return _listening(serve)


class NameServer:
    """Every name has the IPv4 addresses in `hosts`, or with none does not exist."""

    def __init__(self):
        self.hosts, self.times = [], []
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        _in_background(self._serve)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def target(self, port):
        return f"dns://127.0.0.1:{self._socket.getsockname()[1]}/pods.test.:{port}"

    def _serve(self):
        while True:
            query, peer = self._socket.recvfrom(512)
            self.times.append(time.monotonic())
            question = query[12 : query.index(b"\0", 12) + 5]
            hosts = self.hosts if question[-4:-2] == b"\0\1" else []
            flags = b"\x85\x80" if self.hosts else b"\x85\x83"
            head = query[:2] + flags + b"\0\1" + len(hosts).to_bytes(2) + bytes(4)
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4"
            answers = b"".join(record + socket.inet_aton(host) for host in hosts)
            self._socket.sendto(head + question + answers, peer)
