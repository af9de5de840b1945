"""Carries out runs. A lane is one device with its threads, and reports `Outcome`s."""
