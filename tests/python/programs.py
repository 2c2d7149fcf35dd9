"""Runs the built programs, and others."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("QUANTD_BIN", ROOT / "build/bin"))


def run(*command, code=0, **options):
    """Returns all its output, after checking its exit status."""
    done = subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(url):
    """The status and the body; status 0 if nothing answers."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def issue(folder, name, authority, expired=False):
    """NAME.crt and NAME.key for localhost, from an authority that is made on first use."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    if not (folder / f"{authority}.crt").exists():
        own = f"-subj /CN={authority} -keyout {authority}.key -out {authority}.crt"
        run(*f"{request} {own}".split(), cwd=folder)
    own = f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
    signer = f"-CA {authority}.crt -CAkey {authority}.key"
    extensions = "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    run(*f"{request} {own} {signer} {extensions}".split(), cwd=folder)
    if expired:
        run(*f"openssl req -new -key {name}.key -subj /CN={name} -out csr".split(), cwd=folder)
        run(*f"openssl x509 -req -in csr -out {name}.crt {signer} -days -1".split(), cwd=folder)


class Process:
    """A child that is killed on leaving the `with` block."""

    def __init__(self, *command, **options):
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), **{"stdout": self._log, "stderr": self._log} | options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        # Its threads go on working until one of them has taken the signal.
        state = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, self.log()

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def log(self):
        return Path(self._log.name).read_text()

    def wait_for(self, condition):
        def alive_and_met():
            assert self.process.poll() is None, self.log()
            return condition()

        return eventually(alive_and_met)


def python(program, **options):
    """Runs a program that finds the same modules as the tests do."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    head = "import sys, numpy as np, quantd\n"
    return Process(sys.executable, "-c", head + program, env=environment, **options)


class Server(Process):
    """Later flags win over the defaults here."""

    def __init__(self, *flags, program=BIN / "quantd", **options):
        defaults = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--backend=cpu"]
        super().__init__(program, *defaults, "--pool_mib=64", *flags, **options)
        listening = r"listening on (?!unix:)([^\s\"]+)"
        self.address = self.wait_for(lambda: re.search(listening, self.log()))[1]
        self.http = re.search(r"metrics on (http://[^/]+)", self.log())[1]

    def total(self, prefix):
        lines = get(f"{self.http}/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def command(self, *arguments):
        return [BIN / "quantctl", "--server", self.address, *arguments]

    def quantctl(self, *arguments, **options):
        return run(*self.command(*arguments), **options)


@contextlib.contextmanager
def sharing_server(*flags, program=BIN / "quantd"):
    """A server that takes shared memory, and its unix: address."""
    with tempfile.TemporaryDirectory() as folder:
        local = [f"--unix_socket={folder}/socket", "--shared_memory_mib=64"]
        with Server(*local, *flags, program=program) as server:
            yield server, f"unix:{folder}/socket"
