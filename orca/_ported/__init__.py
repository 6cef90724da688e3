"""Supports the old spellings of BigDL Orca and Analytics Zoo. See docs/how-to/bigdl.md.

`paths` maps each old import path to its current module. The torch and the Keras spellings are in
separate modules, so that neither framework loads the other.
"""
