"""The `orca doctor` command, which checks an installation. Start reading at `command.py`."""
