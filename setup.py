from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ["orca", "learn", "ray_context"]

RAY = ["ray[default]>=2.61,<3"]
# pyspark 3.5 imports distutils, which only setuptools provides from Python 3.12 on.
SPARK = ["pyspark>=3.5.7,<5", "setuptools; python_version >= '3.12'"]
ONNX = ["onnx>=1.24", "onnxruntime>=1.32", "onnxscript>=0.7.2"]
KERAS = ["tensorflow>=2.22,<2.23", "tf_keras>=2.22,<2.23"]

# ray_context/environment/extras.py names these extras in the error for a missing package.
EXTRAS = {
    # Horovod itself is not here: pip cannot build it unaided. `orca install-horovod` does.
    "horovod": ["cffi>=1.4", "cmake>=3.13,<5", "pip>=23.2", "pyyaml", "setuptools", "wheel"],
    "images": ["pillow>=11"],
    # This is all that a server needs to load the export of a Keras model.
    "keras-serving": KERAS,
    "mlflow": ["mlflow-skinny>=3.18", *ONNX],  # MLflowCallback exports the model.
    "notebook": ["ipywidgets>=8.1", "matplotlib>=3.9"],
    "onnx": ONNX,
    # raydp pins Spark 3.5, so as part of `spark` it would lock out Spark 4.
    "raydp": ["raydp>=1.6.5,<1.7", *RAY, *SPARK],
    "spark": SPARK,
    "torch": ["torch>=2.13,<3", "torchmetrics>=1.9,<2", *RAY],
    "tensorflow": [*KERAS, *RAY],
    "tensorboard": ["tensorboard>=2.20"],
    "tune": ["ray[tune]>=2.61,<3", *RAY],
    "wandb": ["wandb>=0.22"],
}
EXTRAS["all"] = sorted({requirement for extra in EXTRAS.values() for requirement in extra})
EXTRAS["dev"] = [
    "accelerate",
    "alembic",  # with sqlalchemy, for MLflow's local store
    "bayesian-optimization==1.4.3",  # the last that Tune works with
    "flask-cors",  # for MLflow's tracking server
    "hyperopt",
    "hypothesis",
    "import-linter>=2.18,<3",
    "ipykernel",
    "lightning",
    "mkdocs<2",
    "mkdocs-material",
    "mkdocstrings[python]",
    "moto[server]>=5",
    "mypy>=2.5,<2.6",
    "nbclient",
    "optuna",
    "pre-commit",
    "plotnine",  # ships the table of diamonds
    "pytest",
    "pytest-timeout",
    "ruff>=0.17,<0.18",
    "scikit-learn",
    "sqlalchemy",
    "timm",
    "transformers",
]

setup(
    name="orca-estimator",
    version="0.1.0",
    description="Train PyTorch and Keras models on Spark DataFrames, on Ray, exactly.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=[*PACKAGES, *(f"{name}.*" for name in PACKAGES)]),
    package_data={name: ["py.typed", "*.properties"] for name in PACKAGES},
    install_requires=[
        "cloudpickle>=3.1",
        "filelock>=3.13",
        "fsspec>=2024.6",
        "numpy>=2.0,<3",
        "packaging>=24.2",
        "pandas>=2.2.3,<4",
        "psutil>=7",
        "pyarrow>=23",  # what Ray Data, which raydp imports, asks for
        "tqdm>=4.66",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["orca = orca._cli:main"]},
)
