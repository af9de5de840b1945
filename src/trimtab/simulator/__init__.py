"""Drives the production core on a virtual clock, for machines that are not at hand."""
