# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Tests of the installed wheel. `cargo xtask test packaging` runs them, and names two programs in variables."""

import importlib.metadata
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import libefa_rs
from libefa_rs import EFA_DOCTOR, PROVIDER, CommandError, Fabric, FabricError, RuleBroken, Traffic

RULE_BREAKER = os.environ["RULE_BREAKER"]
HAZARD = os.environ["HAZARD"]
GIDS = ["sh", "-c", "cat /sys/class/infiniband/*/ports/1/gids/0"]


def output(*args):
    return subprocess.run(args, check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_the_package_is_the_installed_one_and_is_typed():
    folder = Path(libefa_rs.__file__).resolve().parent
    assert Path(sys.prefix).resolve() in folder.parents
    assert (folder / "py.typed").exists()
    assert output(sys.executable, "-m", "libefa_rs") == f"{PROVIDER}\n"


def test_the_commands_run_on_the_bundled_provider():
    assert output("efa-sim", "--version").split() == ["efa-sim", importlib.metadata.version("libefa-rs")]
    assert str(PROVIDER) in output("efa-sim", "run", "--provider", "bundled", "--", "efa-doctor", "--json")
    assert str(PROVIDER) in output("efa-sim", "run", "--", "libefa-run", "--require", "efa-doctor", "--json")


def test_the_commands_pass_on_statuses_and_signals():
    assert subprocess.run(["efa-sim", "run", "--", "sh", "-c", "exit 7"]).returncode == 7
    assert subprocess.run(["efa-sim", "run", "--", "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


@pytest.mark.efa_fabric(instance="p4d.24xlarge", namespaces=False)
def test_hosts_can_be_of_an_instance_type(efa_fabric):
    assert efa_fabric.run("b", ["cat", "/sys/class/dmi/id/product_name"]).stdout == "p4d.24xlarge\n"
    assert len(efa_fabric.run("b", GIDS).stdout.split()) == 4


def test_traffic_is_counted_by_host(efa_fabric):
    assert efa_fabric.hosts == ("a", "b")
    efa_fabric.run("a", [EFA_DOCTOR])
    stats = efa_fabric.stats()
    assert stats.providers() == stats.providers("a") == {str(PROVIDER)}
    sent = stats.traffic("send", "a")
    assert sent.bytes > sent.messages > 0
    assert sent.messages == sum(stats.traffic("send", transport=kind).messages for kind in ("srd", "ud"))
    assert stats.traffic("send", "b") == Traffic(0, 0, 0)
    assert stats.counter("tx_bytes", "a") > stats.counter("tx_bytes", "b") == 0


@pytest.mark.efa_fabric(provider=None)
def test_the_systems_provider_can_be_chosen(efa_fabric):
    efa_fabric.run("a", [EFA_DOCTOR], check=False)
    (provider,) = efa_fabric.stats().providers()
    assert provider != str(PROVIDER)


@pytest.mark.efa_fabric(devices=3, profile="efa1")
class TestMarkers:
    @pytest.mark.efa_fabric(["x", "y@far"], devices=2)
    def test_the_closest_one_wins(self, efa_fabric):
        gids = [gid for host in efa_fabric.hosts for gid in efa_fabric.run(host, GIDS).stdout.split()]
        assert efa_fabric.hosts == ("x", "y")
        assert len(set(gids)) == 4
        part = efa_fabric.run("x", ["cat", "/sys/class/infiniband/rdmap79s0/device/device"])
        assert part.stdout == "0xefa1\n"


def test_a_fault_hits_one_host_until_it_is_cleared(efa_fabric):
    efa_fabric.inject("status:code=bad-lkey", on="b")
    efa_fabric.run("a", [EFA_DOCTOR])
    with pytest.raises(CommandError):
        efa_fabric.run("b", [EFA_DOCTOR])
    stats = efa_fabric.stats()
    assert not stats.errors("a") and stats.errors("b")["bad-lkey"] > 0
    efa_fabric.clear_faults()
    efa_fabric.run("b", [EFA_DOCTOR])


def test_a_delay_holds_traffic_back_until_it_is_healed(efa_fabric):
    job = [EFA_DOCTOR, "peer", "--", *efa_fabric.command("b", [])]
    efa_fabric.delay("a", "b", 600)
    delayed = efa_fabric.start("a", job)
    wait_until(lambda: {qp["host"] for qp in efa_fabric.stats().json["qps"]} == {"a", "b"})
    time.sleep(0.5)
    assert efa_fabric.stats().traffic("recv", "b").messages == 0
    delayed.terminate()
    delayed.wait(60)
    efa_fabric.heal("a", "b")
    efa_fabric.run("a", job)


def test_killing_a_host_ends_its_commands_alone(efa_fabric):
    a, b = (efa_fabric.start(host, ["sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE) for host in "ab")
    assert a.stdout.readline() and b.stdout.readline()
    efa_fabric.kill_host("a")
    assert a.wait(60) == -signal.SIGKILL
    assert b.poll() is None


def test_run_gives_input_and_reports_failure(efa_fabric):
    assert efa_fabric.run("a", ["cat"], input="hello").stdout == "hello"
    with pytest.raises(CommandError, match="out of luck") as failure:
        efa_fabric.run("a", ["sh", "-c", "echo out of $0 >&2; exit 3", "luck"])
    assert failure.value.returncode == 3
    with pytest.raises(subprocess.TimeoutExpired):
        efa_fabric.run("a", ["sleep", "600"], timeout=0.2)


def test_mistakes_are_named_and_change_nothing(efa_fabric):
    for mistake, error, word in [
        (lambda: efa_fabric.run("c", ["true"]), FabricError, "a, b"),
        (lambda: efa_fabric.run("a", "ls -l"), TypeError, "list"),
        (lambda: efa_fabric.partition("a", "nowhere"), FabricError, "nowhere"),
        (lambda: efa_fabric.inject("gremlins"), FabricError, "gremlins"),
        (lambda: efa_fabric.stats().errors("c"), ValueError, "a, b"),
        (lambda: efa_fabric.stats().traffic("sent"), ValueError, "send"),
        (lambda: efa_fabric.stats().traffic("send", transport="rc"), ValueError, "srd"),
        (lambda: efa_fabric.stats().counter("drops"), ValueError, "rx_drops"),
        (lambda: Fabric("ab"), TypeError, "list"),
        (lambda: Fabric(profile="efa9"), FabricError, "efa9"),
        (lambda: Fabric(provider="no-such-file"), FabricError, "no-such-file"),
    ]:
        with pytest.raises(error, match=word):
            mistake()
    efa_fabric.run("a", ["true"])


@pytest.mark.parametrize("launcher", ["env", "setsid"])
def test_closing_leaves_nothing_behind(launcher):
    script = f"{launcher} sh -c 'echo $$; exec sleep 600' & wait"
    with Fabric() as fabric:
        command = fabric.start("a", ["sh", "-c", script], stdout=subprocess.PIPE)
        grandchild = int(command.stdout.readline())
    assert command.returncode is not None
    assert not fabric.folder.parent.exists()
    wait_until(lambda: has_ended(grandchild))


def test_closing_does_not_wait_for_a_fork_of_the_test():
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[120], daemon=True)
    with Fabric():
        fork.start()
    assert fork.is_alive()
    fork.kill()
    fork.join()


def test_the_fabric_stops_when_its_owner_is_killed(tmp_path):
    owner = "import os, libefa_rs; f = libefa_rs.Fabric(); print(f.folder, flush=True); os.kill(os.getpid(), 9)"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    folder = subprocess.run([sys.executable, "-c", owner], stdout=subprocess.PIPE, text=True, env=environment).stdout
    assert folder.startswith(str(tmp_path))
    wait_until(Path(folder.strip()).with_name("stats.json").read_text)


def test_a_broken_rule_is_raised_on_closing():
    with pytest.raises(RuleBroken, match="doorbell"), Fabric() as fabric:
        fabric.run("a", [RULE_BREAKER], check=False)


def test_a_broken_rule_fails_the_test_unless_it_is_taken(pytester):
    pytester.makepyfile(f"""
        def test_ignores_it(efa_fabric):
            efa_fabric.run("a", [{RULE_BREAKER!r}], check=False)

        def test_takes_it(efa_fabric):
            efa_fabric.run("a", [{RULE_BREAKER!r}], check=False)
            assert efa_fabric.take_violations()
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*a rule of the device was broken*", "*doorbell*", "FAILED*test_ignores_it*"])


def test_a_hazard_is_a_warning_unless_it_is_taken_or_the_test_is_strict(pytester):
    pytester.makepyfile(f"""
        import pytest

        def test_warned(efa_fabric):
            efa_fabric.run("a", [{HAZARD!r}])

        def test_takes_it(efa_fabric):
            efa_fabric.run("a", [{HAZARD!r}])
            assert [hazard["kind"] for hazard in efa_fabric.take_hazards()] == ["source-changed"]

        @pytest.mark.efa_fabric(strict=True, seed=77, reorder=0.001)
        def test_strict(efa_fabric):
            efa_fabric.run("a", [{HAZARD!r}], check=False)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1, passed=2, warnings=1)
    result.stdout.fnmatch_lines(["seed=77 repeats*", "*HazardWarning*source-changed*", "FAILED*test_strict*"])


@pytest.mark.efa_fabric(reorder=False)
def test_a_partition_can_be_one_way(efa_fabric):
    efa_fabric.partition("b", "a", one_way=True)
    efa_fabric.run("a", [EFA_DOCTOR, "peer", "--", *efa_fabric.command("b", [])], check=False)
    stats = efa_fabric.stats()
    assert stats.traffic("recv", "b").messages > stats.traffic("recv", "a").messages == 0
