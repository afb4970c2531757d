"""The JobSet manifest, against Kubeflow's models of its schema, the command line and the scripts."""

import re

import pytest
import typer
import yaml

from tests.helpers import ROOT
from yalm_jax.cli import app
from yalm_jax.config.parse import load_config
from yalm_jax.parallel.cluster import Flags, initialization

TEXT = (ROOT / "scripts/jobset.yaml").read_text()
MANIFEST = yaml.safe_load(TEXT)
(REPLICATED,) = MANIFEST["spec"]["replicatedJobs"]
JOB = REPLICATED["template"]["spec"]
(CONTAINER,) = JOB["template"]["spec"]["containers"]


def fits_the_schema(manifest):
    """The models pass over a field that they do not know, so it must also come back from them."""
    models = pytest.importorskip("kubeflow_trainer_api.models")

    def is_kept(given, parsed):
        if isinstance(given, dict):
            return all(key in parsed and is_kept(value, parsed[key]) for key, value in given.items())
        return all(map(is_kept, given, parsed)) if isinstance(given, list) else given == parsed

    try:
        return is_kept(manifest, models.JobsetV1alpha2JobSet.from_dict(manifest).to_dict())
    except ValueError:
        return False


def test_it_fits_the_schema():
    assert fits_the_schema(MANIFEST)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("maxRestarts:", "maxRestart:"),
        ("terminationGracePeriodSeconds:", "terminationGracePeriod:"),
        ("mountPath: /dev/shm", "mountPath: /dev/shm, size: 1"),
        ("completions: 4", "completions: four"),
        ("restartPolicy: Never", "restartPolicy: No"),
    ],
)
def test_a_mistake_does_not(right, wrong):
    assert not fits_the_schema(yaml.safe_load(TEXT.replace(right, wrong)))


def test_each_pod_joins_the_job_by_its_command_line():
    name, train = MANIFEST["metadata"]["name"], typer.main.get_command(app).commands["train"]
    assert CONTAINER["command"] == ["yalm", "train"]
    assert (JOB["completionMode"], JOB["parallelism"]) == ("Indexed", JOB["completions"])
    for index in range(JOB["completions"]):
        fields = {
            "metadata.annotations['jobset.sigs.k8s.io/jobset-name']": name,
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        }
        values = {
            one["name"]: one.get("value") or fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
            for one in CONTAINER["env"]
        }
        words = [re.sub(r"\$\((\w+)\)", r"{\1}", word).format(**values) for word in CONTAINER["args"]]
        given = train.make_context("train", words).params
        load_config(given.pop("config"), given.pop("overrides"))
        assert not given.pop("plugins")
        joining = initialization(Flags(**given), values)
        assert (joining["num_processes"], joining["process_id"]) == (JOB["completions"], index)
        port = CONTAINER["ports"][0]["containerPort"]
        assert joining["coordinator_address"] == f"{name}-{REPLICATED['name']}-0-0.{name}:{port}"


def action_after(status, conditions=()):
    """What JobSet does when a pod fails so, by the reasons and messages of Kubernetes' job controller."""
    reason, message = "BackoffLimitExceeded", ""
    for index, rule in reversed(list(enumerate(JOB["podFailurePolicy"]["rules"]))):  # the first match holds
        codes, ending = rule.get("onExitCodes"), f"matching {rule['action']} rule at index {index}"
        if codes and codes["containerName"] == CONTAINER["name"] and status in codes["values"]:
            reason, message = "PodFailurePolicy", f"Container failed with exit code {status} {ending}"
        elif any(one["type"] in conditions for one in rule.get("onPodConditions", ())):
            reason, message = "PodFailurePolicy", f"Pod has condition {conditions[0]} {ending}"
    for rule in MANIFEST["spec"]["failurePolicy"]["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if reason in rule["onJobFailureReasons"] and any(re.search(one, message) for one in patterns):
            return rule["action"]
    return "RestartJobSet"


@pytest.mark.parametrize("script", ["slurm.sh", "relaunch.sh"])
def test_it_gives_up_on_the_statuses_that_the_scripts_do(script):
    (listed,) = re.findall(r"case \$status in ([\d |]+)\)", (ROOT / "scripts" / script).read_text())
    final = [status for status in range(1, 256) if action_after(status) == "FailJobSet"]
    assert [0, *final] == list(map(int, listed.split("|")))


def test_only_a_preemption_counts_as_no_failure():
    free = "RestartJobSetAndIgnoreMaxRestarts"
    assert [status for status in range(1, 256) if action_after(status) == free] == [143]
    assert {action_after(status, ["DisruptionTarget"]) for status in (1, 137, 143)} == {free}
    assert JOB["backoffLimit"] == 0
