"""The parts of an optimizer step: accumulation, precision and clipping."""
