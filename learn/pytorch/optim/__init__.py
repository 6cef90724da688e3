"""The parts of an optimizer step: accumulation, precision, clipping and learning rate schedules."""
