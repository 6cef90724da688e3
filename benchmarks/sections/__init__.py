"""Each has `run(options, folder)`, which gives its figures. The folder is for its data."""
