"""`task.iterate`: many steps of a task that updates its split arguments.

Start at `driver.py`. If the arrays fit on the cards, `slabs.py` keeps them there and exchanges
their edges. Otherwise `passes.py` streams them, with several steps for each visit to a piece.
`costs.py` chooses how many, and `job.py` has what they share.
"""
