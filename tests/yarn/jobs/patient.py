"""Runs a Spark job once a file `end` appears. Arguments: the context's as JSON, and a folder."""

import json
import sys
import time
from pathlib import Path

from orca import init_orca_context, stop_orca_context

arguments, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
arguments["conf"]["spark.hadoop.fs.s3a.secret.key"] = (folder / "secret").read_text()
sc = init_orca_context(**arguments)
print("STARTED", flush=True)
while not (folder / "end").exists():
    time.sleep(0.5)
facts = {
    "sum": sc.range(10).sum(),
    "authenticated": sc._jsc.sc().env().securityManager().isAuthenticationEnabled(),
}
stop_orca_context()
print("FACTS", json.dumps(facts))
