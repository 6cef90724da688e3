"""Implements `orca.data.storage`: one `Store` class for each kind of file system.

`routing` chooses the store for a path, and `atomic_write` makes a write all-or-nothing on any.
"""
