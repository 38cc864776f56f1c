"""The Indexed Job in ``deploy/``. No cluster runs it here."""

import asyncio
import json
import signal
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.batches import obeys, project
from tests.support.machine import Running, until

JOB = yaml.safe_load((Path(__file__).parents[2] / "deploy/job.yaml").read_text())


def test_the_job_is_valid_by_kubernetes_own_schema():
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(JOB, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(JOB | {"spec": JOB["spec"] | {"completion": 1}}, version, strict=True)


@pytest.mark.agents
async def test_a_pod_that_is_killed_goes_on_from_its_output(machine):
    project(machine, ("Not this", "touch other"), ("This", "echo once >> work; sleep 600", "until: test -e work"))
    [container] = JOB["spec"]["template"]["spec"]["containers"]
    results = machine.root / "results/task-2"

    async def pod(name):
        """It has nothing of an earlier pod's but the volume."""
        (home := machine.root / name).mkdir()
        ours = {"REPOSITORY": machine.work, "COMMIT": machine.git("rev-parse", "HEAD"), "RESULTS": results.parent}
        ours |= {"HOME": home, "TIDEOVER_HOME": home / "state", "JOB_COMPLETION_INDEX": 1}
        env = machine.env | {each["name"]: each["value"] for each in container["env"]} | {k: str(ours[k]) for k in ours}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*container["command"], env=env, start_new_session=True, **pipes)
        machine.started.append(running := Running(process, b""))
        return running

    def patch():
        return (results / "changes.patch").read_text() if (results / "changes.patch").exists() else ""

    async with machine.provider(model=obeys, checkpoint_every="500ms") as lab:
        first = await pod("first")
        await until(lambda: "+once" in patch() or first.output.done())
        assert "+once" in patch(), first.err.decode()
        for process in first.descendants():  # so that nothing is left to clean up
            if "after_crash" in " ".join(process.cmdline()):
                process.kill()
        first.process.send_signal(signal.SIGKILL)
        await first.done()
        second = await (await pod("second")).done()
        assert second.status == 0, second.err
        calls = len(lab.requests)
        third = await (await pod("third")).done()
    assert (third.status, len(lab.requests)) == (0, calls), third.err
    assert (patch().count("+once"), "other" in patch()) == (1, False)
    assert json.loads((results / "run.json").read_text())["outcome"] == "completed"
