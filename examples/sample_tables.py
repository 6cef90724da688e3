"""Writes train.parquet and test.parquet, on which you can try batch_job.py and yarn/pipeline.py.

The rows are the Wisconsin breast cancer data (Wolberg, Street and Mangasarian, 1995) that comes
with scikit-learn. Each has 30 measurements of a tumour, and says whether it is malignant.
"""

import argparse
import tempfile
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from orca.data.file import put_local_file_to_remote

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="a local folder, or an address such as hdfs:///data")
parser.add_argument("--label", default="malignant", help="the name to give the label's column")
arguments = parser.parse_args()

rows, benign = load_breast_cancer(return_X_y=True, as_frame=True)
rows[arguments.label] = 1 - benign
train, test = train_test_split(rows, test_size=0.2, stratify=benign, random_state=0)

with tempfile.TemporaryDirectory() as staging:
    train.to_parquet(Path(staging, "train.parquet"), index=False)
    test.to_parquet(Path(staging, "test.parquet"), index=False)
    put_local_file_to_remote(staging, arguments.folder)
