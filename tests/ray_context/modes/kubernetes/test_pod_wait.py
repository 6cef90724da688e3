from ray_context.modes.kubernetes import pod_wait


def test_a_pod_that_is_starting_has_no_problem():
    creating = {"state": {"waiting": {"reason": "ContainerCreating"}}}
    done = {"state": {"terminated": {"exitCode": 0}}}
    status = {"containerStatuses": [creating], "initContainerStatuses": [done]}
    assert not list(pod_wait.problems({"status": status}))
