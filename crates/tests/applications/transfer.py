# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Writes to and reads from host b with a transfer engine, and then tries again across a partition.

usage: transfer.py Mooncake|UCX|LIBFABRIC BYTES EFA_SIM

It runs on host a, and starts its other half with ssh. The two halves talk over TCP.
"""

import ctypes
import os
import random
import shlex
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Client, Listener

PORT = 7000
kind, size, efa_sim = sys.argv[1], int(sys.argv[2]), sys.argv[3]
host = socket.gethostname()
memory = ctypes.create_string_buffer(size)
address = ctypes.addressof(memory)


class Mooncake:
    def __init__(self):
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        assert self.engine.initialize(host, "P2PHANDSHAKE", "efa", "") == 0
        assert self.engine.register_memory(address, size) == 0
        self.name = f"{host}:{self.engine.get_rpc_port()}"

    def connect(self, name):
        self.peer = name

    def progress(self):
        pass

    def transfer(self, operation, remote_address):
        call = {"WRITE": self.engine.transfer_sync_write, "READ": self.engine.transfer_sync_read}[operation]
        return call(self.peer, address, remote_address, size) == 0


class Nixl:
    def __init__(self):
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(host, nixl_agent_config(backends=[kind]))
        self.agent.register_memory([(address, size, 0, "")], "DRAM")
        self.name = self.agent.get_agent_metadata()

    def connect(self, name):
        self.peer = self.agent.add_remote_agent(name)

    def progress(self):
        self.agent.get_new_notifs()

    def transfer(self, operation, remote_address):
        from nixl_cu12._bindings import nixlBackendError, nixlRemoteDisconnectError

        here, there = (self.agent.get_xfer_descs([(start, size, 0)], "DRAM") for start in (address, remote_address))
        handle = self.agent.initialize_xfer(operation, here, there, self.peer)
        try:
            state = self.agent.transfer(handle)
            while state == "PROC":
                time.sleep(0.001)
                state = self.agent.check_xfer_state(handle)
        except (nixlBackendError, nixlRemoteDisconnectError):
            return False
        return state == "DONE"


def meet(connection):
    """Returns this host's engine, connected to the other's, and the address of the other's memory."""
    engine = Mooncake() if kind == "Mooncake" else Nixl()
    connection.send((engine.name, address))
    name, remote_address = connection.recv()
    engine.connect(name)
    return engine, remote_address


def target():
    """Swaps the memory's content for whatever the initiator sends, until that is nothing."""
    connection = Client(("a", PORT))
    engine, _ = meet(connection)
    while True:
        while not connection.poll(0.001):
            engine.progress()
        content = connection.recv()
        if content is None:
            return
        former, memory.raw = memory.raw, content
        connection.send(former)


def initiator():
    listener = Listener((host, PORT))
    other_half = subprocess.Popen(["ssh", "b", shlex.join([sys.executable, *sys.argv])])
    connection = listener.accept()
    engine, remote_address = meet(connection)

    def swap_remote(content):
        connection.send(content)
        return connection.recv()

    first, second = (random.Random(seed).randbytes(size) for seed in (1, 2))
    memory.raw = first
    assert engine.transfer("WRITE", remote_address) and swap_remote(second) == first
    assert engine.transfer("READ", remote_address) and memory.raw == second
    print("checked every byte", flush=True)

    subprocess.run([efa_sim, "ctl", "partition", "a", "b"], check=True)
    memory.raw = first
    assert not engine.transfer("WRITE", remote_address), "a write across the partition succeeded"
    assert swap_remote(second) == second, "bytes went round the partition"
    print("the partition was reported", flush=True)
    connection.send(None)
    assert other_half.wait() == 0


initiator() if host == "a" else target()
# NIXL's libnl and the host's crash in each other's exit handlers, with the C provider too.
os._exit(0)
