"""Steps the core, and connects it to the program on one side and the lanes on the other.

Start at `submission.py`, which takes calls, and `engine.py`, which steps the core.
"""
