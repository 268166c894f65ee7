# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
"""Moves checked data between two NIXL agents in one process: a WRITE and then a READ, each with a notification.

usage: nixl_transfer.py BYTES
"""

import os
import random
import sys
import time

import numpy
from nixl_cu12 import nixl_agent, nixl_agent_config

size = int(sys.argv[1])


class Side:
    def __init__(self, name):
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, backends=["UCX"]))
        self.memory = numpy.zeros(size, numpy.uint8)
        address = self.memory.ctypes.data
        self.agent.register_memory([(address, size, 0, "")], "DRAM")
        self.descriptors = self.agent.get_xfer_descs([(address, size, 0)], "DRAM")


def transfer(operation, source, destination):
    data, note = random.Random(operation).randbytes(size), operation.encode()
    source.memory[:] = numpy.frombuffer(data, numpy.uint8)
    handle = initiator.agent.initialize_xfer(operation, initiator.descriptors, target.descriptors, "target", note)
    state, notes = initiator.agent.transfer(handle), []
    while state != "DONE" or not notes:
        assert state != "ERR", f"the {operation} failed"
        time.sleep(0.001)
        notes += target.agent.get_new_notifs().get("initiator", [])
        state = initiator.agent.check_xfer_state(handle)
    assert notes == [note], notes
    assert destination.memory.tobytes() == data, f"the {operation} moved the wrong data"
    initiator.agent.release_xfer_handle(handle)
    print(f"{operation} checked")


initiator, target = Side("initiator"), Side("target")
initiator.agent.add_remote_agent(target.agent.get_agent_metadata())
target.agent.add_remote_agent(initiator.agent.get_agent_metadata())
transfer("WRITE", initiator, target)
transfer("READ", target, initiator)
del initiator, target

# The wheel's libnl and the host's crash in each other's exit handlers, with the C provider too.
sys.stdout.flush()
os._exit(0)
