"""What `tt.resumable` is made of.

`loop` decides when to save, and `signals` tells it when to stop. `capture` turns the program's
state into a snapshot, `compare` says whether one fits, and `restore` puts it back. `memory` keeps
views together. `writer`, `folder` and `file` take snapshots to the disk.

What `state_dict` leaves out is found by a survey of `parts`, saved as `changes` since the loop
began, and restored by `edits`. `pins` keeps what is shared, and `watch` has a loop's surveys.
`items`, `draws` and `probes` replay its iterable. `loaders` and `libraries` know the classes of
other libraries.
"""
