"""The `orca install-horovod` command, which builds Horovod. Start reading at `command.py`."""
