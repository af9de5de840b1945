"""Runs the chunk functions of stock array programs on a GPU. Start at `choice.py`."""
