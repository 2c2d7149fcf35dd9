"""A user's address, as gRPC wants it."""

import ipaddress
import re
import socket
from dataclasses import dataclass

from quantd._errors import InvalidArgumentError, QuantdError


@dataclass(frozen=True)
class Target:
    """`host` is the first of a list, whose URI has only numbers."""

    uri: str
    host: str | None = None

    @property
    def direct(self) -> bool:
        """Whether to pass by any proxy, which could reach neither this host nor a list."""
        if self.uri.startswith("unix") or "," in self.uri:
            return True
        host = self.uri.partition(":")[2].rpartition("/")[2].rpartition(":")[0].strip("[]")
        try:
            numbers = ipaddress.ip_address(host)
        except ValueError:
            return f".{host}".lower().removesuffix(".").endswith(".localhost")
        numbers = getattr(numbers, "ipv4_mapped", None) or numbers
        return numbers.is_loopback or numbers.is_unspecified


def hosts_of(address: str) -> list[tuple[str, str]]:
    """Each host and its port, of a list with commas."""
    servers = []
    for one in map(str.strip, address.split(",")):
        match = re.fullmatch(r"\[?([^/]+?)\]?:([0-9]+)", one)
        if match is None or not 0 < int(match[2]) < 65536:
            raise InvalidArgumentError(f"the server address '{one}' is not HOST:PORT")
        servers.append((match[1], match[2]))
    return servers


def target_for(address: str) -> Target:
    """gRPC takes a list only of numeric addresses, all of one family."""
    address = address.strip()
    if re.match(r"(dns|ipv4|ipv6|unix|unix-abstract|xds):", address):
        return Target(address)
    servers = hosts_of(address)
    if len(servers) == 1:
        return Target(f"dns:///{address}")
    forms = ((socket.AF_INET, "ipv4:", "{}:{}"), (socket.AF_INET6, "ipv6:", "[{}]:{}"))
    for family, scheme, form in forms:
        numeric = []
        try:
            for host, port in servers:
                found = socket.getaddrinfo(host, None, family, flags=socket.AI_V4MAPPED)
                numeric.append(form.format(found[0][4][0], port))
        except OSError:
            continue
        return Target(scheme + ",".join(numeric), servers[0][0])
    raise QuantdError(f"cannot resolve the host '{host}'", "UNAVAILABLE")
