# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Tests of a two-host job on simulated EFA devices. They need libibverbs, pytest and the libefa-rs wheel.

    pytest test_fabric.py

The job here is `efa-doctor peer`, which starts a second copy of itself on the other host, as mpirun would through ssh.
Put your own program in its place.
"""

import subprocess

import pytest

from libefa_rs import EFA_DOCTOR, Fabric

pytestmark = pytest.mark.efa_fabric(hosts=["head", "worker"])


def run_job(fabric: Fabric) -> "subprocess.CompletedProcess[str]":
    launcher = fabric.command("worker", [])
    return fabric.run("head", [EFA_DOCTOR, "peer", "--", *launcher], check=False)


def test_the_job_really_uses_efa(efa_fabric: Fabric) -> None:
    job = run_job(efa_fabric)
    assert job.returncode == 0, job.stdout

    # A job that fell back to TCP would succeed too, but would leave these at zero.
    stats = efa_fabric.stats()
    assert stats.traffic("send", host="head", transport="srd").messages > 0
    assert stats.traffic("remote_write", host="worker").bytes > 0
    assert not stats.errors()


def test_the_job_reports_a_partition_and_works_after_it(efa_fabric: Fabric) -> None:
    efa_fabric.partition("head", "worker")
    assert run_job(efa_fabric).returncode != 0
    assert efa_fabric.stats().errors()["unreachable"] > 0

    efa_fabric.heal()
    assert run_job(efa_fabric).returncode == 0


def test_the_job_reports_a_failed_request(efa_fabric: Fabric) -> None:
    efa_fabric.inject("status:code=rnr", on="head")
    assert run_job(efa_fabric).returncode != 0
    assert efa_fabric.stats().errors("head")["rnr"] > 0
