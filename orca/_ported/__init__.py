"""Old spellings of BigDL Orca and Analytics Zoo, and their translation. docs/porting.md lists them.

`paths` says where each is found. The torch and the Keras ones are apart, so that neither
framework loads the other.
"""
