"""Downloads Hadoop's s3a connector for the tests: `python -m tests.orca.data.storage.fetch`."""

import subprocess

from tests.yarn.fetch import CACHE

FOLDER = CACHE / "s3a"
# The release whose client pyspark 3.5 holds, and the SDK that it was built with.
ARTIFACTS = ("org.apache.hadoop:hadoop-aws:3.3.4", "com.amazonaws:aws-java-sdk-bundle:1.12.262")
JARS = [FOLDER / f"{'-'.join(artifact.split(':')[1:])}.jar" for artifact in ARTIFACTS]

if __name__ == "__main__":
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy"
    for artifact in ARTIFACTS:
        options = [f"-Dartifact={artifact}", f"-DoutputDirectory={FOLDER}"]
        subprocess.run(["mvn", "--batch-mode", "--quiet", goal, *options], check=True, timeout=1800)
