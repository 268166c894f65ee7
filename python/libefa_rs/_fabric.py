# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""A fabric of simulated hosts, driven through `efa-sim serve`, `run --join` and `ctl`."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Union

from ._files import EFA_SIM
from ._stats import Stats

Word = Union[str, "os.PathLike[str]"]

# The shell stops the server at the first line or the end of its input, so none is left even if this process is killed.
_UNTIL_INPUT = '"$@" & exec >&-; read -r _; kill $! 2>/dev/null; wait $!'
_RULE_BROKEN = 123


class FabricError(Exception):
    """efa-sim refused a setting or a request, or has stopped."""


class RuleBroken(AssertionError):
    """A command broke a rule of the device, or loaded another provider than the one that was asked for."""


class HazardWarning(UserWarning):
    """A command did something that is usually wrong on EFA, such as reusing a buffer before its completion."""


class CommandError(subprocess.CalledProcessError):
    """A command failed. The message includes what it printed."""

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.stdout or ''}{self.stderr or ''}"


class Fabric:
    """Hosts with simulated EFA devices, on one network that a test can break.

    The fabric runs from its construction until `close`, which leaving a `with` block calls. Where a method takes a
    *place*, that is a host, or one NIC of it such as `a/rdmap80s0` or `a/1`.

    Args:
        hosts: The hosts' names. `name@zone` puts a host in another availability zone.
        instance: An EC2 instance type, such as `p5.48xlarge`. Each host gets its NICs and its PCI tree.
        namespaces: Whether hosts of an instance type each have a name, an IP address and shared memory of their own.
        devices: How many NICs each host has: by default as many as the instance type, or one.
        profile: The device's limits and capabilities: `full`, `efa1`, `efa0`, or the path of a profile. The default is
            the instance type's, or `full`.
        provider: The provider that commands must load: `bundled`, a path, or None for the system's.
        reorder: SRD requests that are posted less than this many seconds apart are shuffled. True is efa-sim's
            default, and False or 0 keeps requests and their bytes in order.
        seed: The seed for `reorder`, and for faults that hit a share of the requests. None picks a new one.
        strict: Whether a hazard counts as a broken rule. Otherwise it is a `HazardWarning`.
    """

    def __init__(
        self,
        hosts: Sequence[str] = ("a", "b"),
        *,
        instance: str | None = None,
        namespaces: bool = True,
        devices: int | None = None,
        profile: Word | None = None,
        provider: Word | None = "bundled",
        reorder: bool | float = True,
        seed: int | None = None,
        strict: bool = False,
    ) -> None:
        _refuse_string(hosts, "hosts")
        self.hosts = tuple(host.partition("@")[0] for host in hosts)
        """The hosts' names, without their zones."""
        self._provider = _provider_option(provider)
        self._commands: list[subprocess.Popen[str]] = []
        self._violations_taken = 0
        self._hazards_taken = 0
        self.seed = secrets.randbits(32) if seed is None else seed
        """The seed that repeats this fabric's order of requests and its faults."""
        self._scratch = tempfile.TemporaryDirectory(prefix="efa-fabric-")
        self.folder = Path(self._scratch.name, "fabric")
        """The folder that `efa-sim ctl` and `efa-sim run --join` take."""
        self._final_stats = self.folder.with_name("stats.json")
        self._log = self.folder.with_name("log")

        options = [f"--hosts={','.join(hosts)}"]
        given = {"instance": instance, "devices": devices, "profile": None if profile is None else os.fspath(profile)}
        options += [f"--{name}={value}" for name, value in given.items() if value is not None]
        options += ["--no-namespaces"] if instance is not None and not namespaces else []
        options += [f"--seed={self.seed}", f"--stats={self._final_stats}", *(["--strict"] if strict else [])]
        options += [] if reorder is True else [f"--reorder={_time(reorder)}"]
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                ["/bin/sh", "-c", _UNTIL_INPUT, "sh", EFA_SIM, "serve", self.folder, *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        if self._server.stdout is None or self._server.stdout.readline() != b"ready\n":
            with self._scratch:
                self._stop_server()
                raise FabricError(self._log.read_text().strip())

    def __enter__(self) -> Fabric:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def command(self, host: str, args: Sequence[Word]) -> list[str]:
        """Return the command line that runs `args` on `host`, for a launcher that would otherwise use ssh."""
        _refuse_string(args, "args")
        if host not in self.hosts:
            raise FabricError(f"there is no host {host!r}: the hosts are {', '.join(self.hosts)}")
        words: list[Word] = [EFA_SIM, "run", "--join", self.folder, f"--host={host}", *self._provider, "--", *args]
        return [os.fspath(word) for word in words]

    def start(self, host: str, args: Sequence[Word], **options: Any) -> subprocess.Popen[str]:
        """Start a command on `host`. The options are those of `subprocess.Popen`. Closing the fabric ends it."""
        process = subprocess.Popen(self.command(host, args), **{"text": True, **options, "start_new_session": True})
        self._commands.append(process)
        return process

    def run(
        self,
        host: str,
        args: Sequence[Word],
        *,
        check: bool = True,
        timeout: float | None = 60,
        input: str | None = None,
        **options: Any,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command on `host` to its end, and return its status and output.

        Raises:
            CommandError: The command failed, and `check` is true.
            subprocess.TimeoutExpired: It ran for `timeout` seconds, and has been killed with its children.
        """
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.start(host, args, **{**streams, **options})
        try:
            stdout, stderr = process.communicate(input, timeout)
        except subprocess.TimeoutExpired as expired:
            _kill(process)
            expired.cmd = args
            raise
        if check and process.returncode != 0:
            raise CommandError(process.returncode, args, stdout, stderr)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def partition(self, place: str, other_place: str, *, one_way: bool = False) -> None:
        """Cut the network between two places, or with `one_way` only from the first to the second."""
        self._control("partition", place, other_place, *(["--one-way"] if one_way else []))

    def delay(self, place: str, other_place: str, seconds: float) -> None:
        """Hold back the traffic between two places."""
        self._control("delay", place, other_place, _time(seconds))

    def heal(self, *places: str) -> None:
        """End the partition and the delay between two places. With no places, end them all."""
        self._control("heal", *places)

    def inject(self, fault: str, on: str | None = None) -> None:
        """Add a fault of `efa-sim run --fault`, such as `status:code=rnr,nth=3`, everywhere or `on` one place."""
        self._control("fault", fault, *([] if on is None else ["--on", on]))

    def clear_faults(self) -> None:
        """Remove the faults that `inject` added."""
        self._control("clear-faults")

    def kill_host(self, host: str) -> None:
        """Kill the commands of a host and silence its NICs. The next command on it boots it again."""
        self._control("kill-host", host)

    def stats(self) -> Stats:
        """Return the statistics as they are now."""
        return Stats(json.loads(self._control("stats")))

    def take_violations(self) -> list[str]:
        """Return the rules that were broken since the last call. Those no longer fail the test."""
        return self._take_violations(self.stats())

    def take_hazards(self) -> list[dict[str, Any]]:
        """Return the hazards since the last call, each with its `kind` and `message`. Those are not warned of."""
        return self._take_hazards(self.stats())

    def check(self) -> None:
        """Warn of the hazards that have not been taken, and raise `RuleBroken` if a violation has not been."""
        if not self.closed:
            self._check(self.stats())

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._server.returncode is not None

    def close(self) -> None:
        """Kill the commands that still run and stop the fabric. Raise `RuleBroken` as `check` does."""
        if self.closed:
            return
        with self._scratch:
            for process in self._commands:
                _kill(process)
            self._stop_server()
            if self._server.returncode not in (0, _RULE_BROKEN):
                raise FabricError(f"efa-sim ended with status {self._server.returncode}: {self._log.read_text()}")
            self._check(Stats(json.loads(self._final_stats.read_text())))

    def _stop_server(self) -> None:
        # Closing the pipe is not enough while a fork of this process, such as one of multiprocessing's, holds it too.
        self._server.communicate(b"\n")

    def _take_violations(self, stats: Stats) -> list[str]:
        violations: list[str] = stats.json["violations"][self._violations_taken :]
        self._violations_taken += len(violations)
        return violations

    def _take_hazards(self, stats: Stats) -> list[dict[str, Any]]:
        hazards: list[dict[str, Any]] = stats.json["hazards"][self._hazards_taken :]
        self._hazards_taken += len(hazards)
        return hazards

    def _check(self, stats: Stats) -> None:
        violations = self._take_violations(stats)
        for hazard in self._take_hazards(stats):
            if hazard["message"] not in stats.json["violations"]:
                warnings.warn(hazard["message"], HazardWarning, stacklevel=3)
        if violations:
            raise RuleBroken("a rule of the device was broken:\n" + "\n".join(violations))

    def _control(self, *words: str) -> str:
        result = subprocess.run([EFA_SIM, "ctl", self.folder, *words], capture_output=True, text=True)
        if result.returncode != 0:
            raise FabricError(result.stderr.strip())
        return result.stdout


def _refuse_string(value: object, name: str) -> None:
    """Refuse a string where a sequence of them is meant, since it would be taken letter by letter."""
    if isinstance(value, str):
        raise TypeError(f"{name} must be a list of strings, not the string {value!r}")


def _provider_option(provider: Word | None) -> list[str]:
    if provider is None:
        return []
    if provider == "bundled":
        return ["--provider=bundled"]
    if not os.path.isfile(provider):
        raise FabricError(f"the provider {os.fspath(provider)!r} is neither 'bundled' nor a file")
    # A command may run in another folder.
    return [f"--provider={os.path.abspath(provider)}"]


def _time(seconds: float) -> str:
    return f"{round(seconds * 1e6)}us"


def _descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            # The state and the parent follow the program's name, which is in brackets and may hold anything.
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(pid))
    found = children.pop(ancestor, [])
    for descendant in found:
        found += children.pop(descendant, [])
    return found


def _kill(process: subprocess.Popen[str]) -> None:
    """Kill a command and its children, and close its pipes."""
    # Once the process has been waited for, its id may be another's.
    if process.returncode is None:
        # Launchers such as mpirun and torchrun put their children in process groups of their own.
        for target in [*_descendants(process.pid), -process.pid]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError), process:
        pass
