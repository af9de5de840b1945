"""Decisions only: what runs where, what is copied, and what is evicted.

The core holds sizes and identities, never arrays, and has no thread, clock or I/O. A driver
reports events to a `Scheduler` and carries out the commands that `decide` returns.

Devices are small integers: 0 is the host, and the GPUs count from 1. A set of devices is a
bitmask.

Start with `model.py`, which defines the terms, and `scheduler.py`, which lists the events. Tasks
that use handles form a graph, and `dispatch.py` chooses their devices. `placement.py` chooses for
all others.
"""
