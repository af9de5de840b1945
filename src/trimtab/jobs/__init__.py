"""Commands that run under a reservation. Nothing here imports NumPy or PyTorch.

`supervisor` takes a job through its life: `planning` says what to ask the ledger for, `keeper`
starts and ends its processes, and `monitor` watches them. `records` lets it outlive a reboot.
`holding` changes its grant as it runs. `runner` gives each job of a sweep a supervisor in turn.
"""
