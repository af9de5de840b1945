"""Drives the core with real threads, streams and arrays.

    submission   scans a call's arguments, and puts it in the engine's inbox
    engine       steps the core, and hands its commands to threads
    attempt      prepares arguments, runs the body, and delivers results and updates

`mirror`, `gpu_lane` and `handoff` import torch, so they are imported only once a call needs them.
"""
