"""Gives a task that seeds, saves or restores a global random generator a stream of its own.

A *source* is one global generator: Python's, NumPy's, or PyTorch's for one device. A *stream* is a
state of it. All threads draw from the shared stream, until a body seeds, saves or restores. From
then on that body, its threads and the tasks that it calls draw from a private one. No body ever
waits for another, so seeded tasks run side by side, and may wait for each other.

`scopes.py` says which stream a thread has. `python.py`, `numpy.py` and `torch/generators.py` put
hooks beneath the libraries' functions, which stay the objects that they were, so that names bound
earlier are covered. `watching.py` installs those. `lanes/draws.py` opens and closes a body's scope.
"""
