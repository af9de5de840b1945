"""The machine's reservations, shared by all processes and users with no daemon.

Each holder or waiter keeps one locked file (`files`), which holds an `entries.Entry`. Whoever wants
something reads them all, reconciles them with the driver (`books`), and works out by itself
whether its turn has come (`queue`). `claim` does this for one entry.
"""
