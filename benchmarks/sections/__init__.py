"""Each section has `run(options, folder)`, which returns its figures and keeps data in `folder`."""
