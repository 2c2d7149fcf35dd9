"""Blocks spread over servers that come and go."""

import contextlib
import socket

import numpy as np
import pytest
from arrays import normal
from programs import Server, eventually, free_port

import quantd

PUTS = 'quantd_operations_total{device="cpu",rpc="PutWeights"'
X = normal(1, 256, dtype=np.float32)


class Service:
    """A headless Service: one name, whose servers have one port and an address each."""

    def __init__(self, stack, monkeypatch):
        self.port, self.servers, self.listed, self._stack = free_port(), {}, [], stack
        self.address, real = f"quantd.test:{self.port}", socket.getaddrinfo

        def look_up(host, *args, **options):
            if host != "quantd.test":
                return real(host, *args, **options)
            if not self.listed:
                raise socket.gaierror(socket.EAI_NONAME, "no pod is ready")
            return [one for name in self.listed for one in real(name, *args, **options)]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)

    def start(self, number, *flags):
        host = f"127.0.0.{number}"
        server = self._stack.enter_context(Server(f"--listen={host}:{self.port}", *flags))
        self.servers[server.address] = server
        self.listed = sorted({*self.listed, host})
        return server


@pytest.fixture
def service(monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Service(stack, monkeypatch)


def put_networks(fleet, count):
    """Each takes 72 KiB."""
    values = normal(count, 2, 256, 256, dtype=np.float32) / 16
    return [
        fleet.put_block([fleet.quantize(one, "nf4") for one in pair], activation="gelu")
        for pair in values
    ]


def outputs(fleet, blocks):
    return [fleet.run_block(block, X, timeout=60).tobytes() for block in blocks]


def test_only_the_share_of_a_server_that_goes_or_comes_moves(service, form):
    # The blocks take 7 MiB.
    first, second, third = (service.start(n, "--weights_mib=6") for n in (1, 2, 3))
    with quantd.Fleet(service.address) as fleet, quantd.Fleet(service.address) as another:
        blocks = put_networks(fleet, 100)
        expected = outputs(fleet, blocks)

        def homes():
            return [fleet.homes(block)[0] for block in blocks]

        def holds(server, count):
            server.wait_for(lambda: server.total(PUTS) >= count)
            return server.total(PUTS) == server.total("quantd_blocks_resident") == count

        before = homes()
        assert [another.homes(block)[0] for block in blocks] == before
        assert all(holds(one, before.count(one.address)) for one in (first, second, third))

        third.kill()
        assert outputs(fleet, blocks) == expected
        assert fleet.servers == [first.address, second.address]
        between = homes()
        assert {a for a, b in zip(before, between, strict=True) if a != b} == {third.address}
        assert all(holds(one, between.count(one.address)) for one in (first, second))

        fourth = service.start(4, "--weights_mib=6")
        eventually(lambda: fourth.address in fleet.servers)
        assert outputs(fleet, blocks) == expected
        after = homes()
        assert {b for a, b in zip(between, after, strict=True) if a != b} == {fourth.address}
        assert holds(fourth, after.count(fourth.address))
        assert all(holds(one, between.count(one.address)) for one in (first, second))


def test_spare_copies_are_made_again_after_a_loss(service, form):
    servers = [service.start(n) for n in (1, 2, 3)]

    def resident():
        return sum(server.total("quantd_blocks_resident") for server in servers)

    with quantd.Fleet(service.address, copies=2) as fleet:
        blocks = put_networks(fleet, 40)
        expected = outputs(fleet, blocks)
        assert resident() == 80
        servers[0].kill()
        assert outputs(fleet, blocks) == expected
        assert all(
            server.total('quantd_weights_lookups_total{result="miss"}') == 0 for server in servers
        )
        eventually(lambda: resident() == 80)
        servers[0] = service.start(1)
        home = servers[0].address
        eventually(lambda: home in fleet.servers)
        share = sum(home in fleet.homes(block) for block in blocks)
        eventually(lambda: servers[0].total("quantd_blocks_resident") == share > 0)
        assert all(map(fleet.drop_weights, blocks))
        assert resident() == 0


def test_a_frozen_servers_calls_move_and_return(service, form):
    service.start(1), service.start(2)
    with quantd.Fleet(service.address) as fleet:
        blocks = put_networks(fleet, 2)
        expected, summed = outputs(fleet, blocks), fleet.run_block(blocks, X)
        (home,) = fleet.homes(blocks[0])
        service.servers[home].freeze()
        with pytest.raises(quantd.QuantdError) as failure:
            fleet.run_block(blocks[0], X, timeout=0.2)
        assert failure.value.code == "DEADLINE_EXCEEDED"
        np.testing.assert_array_equal(fleet.run_block(blocks, X, timeout=25), summed)
        assert home not in fleet.servers
        service.servers[home].thaw()
        eventually(lambda: fleet.homes(blocks[0]) == [home])
        assert outputs(fleet, blocks) == expected


def test_a_block_goes_to_a_server_that_it_fits(service):
    service.start(1, "--weights_mib=1"), service.start(2, "--weights_mib=16")
    with quantd.Fleet(service.address) as fleet:
        for seed in range(6):
            tensor = fleet.quantize(normal(8192, 256, seed=seed), "nf4")
            (y,) = fleet.run_block(fleet.put_block([tensor]), X)
            np.testing.assert_allclose(y, X @ fleet.dequantize(tensor).T, atol=0.05)
        with pytest.raises(quantd.QuantdError, match="--weights_mib"):
            fleet.put_block([fleet.quantize(normal(1 << 17, 256), "nf4")])
        with pytest.raises(quantd.InvalidArgumentError, match="up and down"):
            fleet.put_block([tensor], activation="silu")
        assert len(fleet.servers) == 2


def test_a_fleet_with_no_server_says_so_and_finds_one_later(service):
    with quantd.Fleet(service.address, retry_timeout=0.1) as fleet:
        with pytest.raises(quantd.QuantdError, match=r"cannot resolve 'quantd\.test"):
            fleet.info()
        server = service.start(1)
        eventually(lambda: fleet.servers == [server.address])
        assert "experts" in fleet.info().blocks
        server.kill()
        with pytest.raises(quantd.QuantdError, match=server.address):
            fleet.info()
    for address, options in (("unix:/socket", {}), (server.address, {"copies": 0})):
        with pytest.raises(quantd.InvalidArgumentError):
            quantd.Fleet(address, **options)


def test_servers_show_the_certificate_of_their_name(certificates):
    flags = [f"--tls_cert={certificates}/server.crt", f"--tls_key={certificates}/server.key"]
    with Server(*flags) as server:
        address = server.address.replace("127.0.0.1", "localhost")
        with quantd.Fleet(address, tls=quantd.Tls(certificates / "ca.crt")) as fleet:
            assert fleet.servers == [server.address]
            assert "nf4" in fleet.info().schemes
