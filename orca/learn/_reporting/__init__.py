"""The `FitListener` interface, and the code that shows and records what a call does."""
