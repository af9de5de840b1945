"""Looks into Python objects: what they hold, where they overlap, and how they are cut and joined.

The back ends register the classes of their array libraries with `arrays` and `tree`.
"""
