"""What `tt.resumable` is made of.

`loop` decides when to save, and `signals` tells it when to stop. `capture` turns the program's
state into a snapshot, `compare` says whether one fits, and `restore` puts it back. `writer`,
`folder` and `file` take snapshots to the disk.
"""
