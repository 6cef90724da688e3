"""Shows and records what happens during a call: progress, history, plots and MLflow."""
