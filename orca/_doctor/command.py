"""Runs every check, prints the findings, and returns the exit status."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

from orca._doctor import frameworks, hadoop, machine, python, runtimes
from orca._doctor.findings import Finding, Status, format_finding
from ray_context.environment import extras

Check = Callable[[], Iterable[Finding]]

CHECKS: dict[str, Check] = {
    "Python": python.interpreter,
    "orca": python.requirements,
    "Java": runtimes.java,
    "Spark": runtimes.spark,
    "Ray": runtimes.ray,
    "raydp": runtimes.raydp,
    "torch": frameworks.torch,
    "TensorFlow": frameworks.tensorflow,
    "ONNX": frameworks.onnx,
    "Horovod": frameworks.horovod,
    "Hadoop": hadoop.configuration,
    "Shared memory": machine.shared_memory,
    "Host name": machine.host_name,
    "Temp folder": machine.temp_folder,
}


def doctor(topics: Collection[str] = tuple(CHECKS)) -> int:
    """Runs the checks of these topics. Returns 1 if any finds an error, and otherwise 0."""
    counts: Counter[Status] = Counter()
    # The checks run in parallel, because the slow ones only wait for other processes.
    with ThreadPoolExecutor(len(topics)) as pool:
        results = pool.map(_run, [CHECKS[topic] for topic in topics])
        for topic, findings in zip(topics, results, strict=True):
            for finding in findings:
                counts[finding.status] += 1
                print(format_finding(topic, finding), flush=True)
    errors, warnings = counts[Status.ERROR], counts[Status.WARNING]
    verdict = "orca cannot start here" if errors else "orca can start here"
    if not errors and not (extras.is_installed("pyspark") and extras.is_installed("ray")):
        verdict = "orca can be used here to predict, but training needs both Spark and Ray"
    print(f"\n{errors} error(s) and {warnings} warning(s): {verdict}.")
    return 1 if errors else 0


def _run(check: Check) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(check())
    except Exception as error:  # an installation can be broken in any way
        findings.append(Finding(Status.WARNING, f"Could not be checked: {error!r}"))
    return findings
