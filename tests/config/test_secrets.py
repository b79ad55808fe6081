"""Secrets in a job's `cluster` section."""

import pytest
import yaml

from raytrain_app import JobError, load_job
from raytrain_app.config import yaml_text
from raytrain_app.run import record as job_record
from raytrain_app.storage.location import Location

JOB = {"model": {"path": "owner/model"}, "data": {"train": "rows.jsonl"}}
HEX = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "hunter2") for name in ("PGPASSWORD", "DB_PASS", "WANDB_KEY", "MYSQL_PWD", "SECRET_FOR_DB")),
        ("DB_PASS", "123456"),
        ("DEPLOY", "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n"),
        ("HEADERS", "Authorization: Bearer hunter2"),
        ("HEADERS", "Bearer hunter2"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20hunter2"),
        ("GH", "ghp_" + "a" * 36),
        ("WANDB", HEX),
        ("OTHER", "q7Zk2LmP9xWv4RtY8bNc"),
        ("OTHER", "/7Zk2LmP9xWv4/RtY8bNcQ1sDf6GhJ3kLp0oIuYt"),
        ("SENTRY_DSN", f"https://{HEX}@errors.test/1"),
    ],
)
def test_a_secret_variable_is_refused_and_not_repeated(name, value):
    patch = {"spec": {"containers": [{"env": [{"name": name, "value": value}]}]}}
    for cluster in ({"env": {name: value}}, {"worker_patch": patch}):
        with pytest.raises(JobError, match=rf"^cluster\..*{name}: this looks like a secret") as caught:
            load_job(JOB | {"cluster": cluster})
        assert value not in str(caught.value)


def test_ordinary_variables_are_accepted():
    env = {
        "NCCL_DEBUG": "WARN",
        "NCCL_IB_HCA": "mlx5_0,mlx5_1",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:512",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HOME": f"/mnt/raytrain/{HEX}",
        "AWS_ENDPOINT_URL": f"https://{HEX}.storage.test",
        "NO_PROXY": "localhost,192.0.2.1,.svc.cluster.local",
        "GOOGLE_APPLICATION_CREDENTIALS": "/var/secrets/google.json",
        "DB_PASSWORD_FILE": "password.txt",
        "GIT_COMMIT": HEX,
        "WANDB_RUN_ID": "q7Zk2LmP9xWv4RtY8bNc",
        "WANDB_NOTES": "Qwen2VLForConditionalGeneration on Llama-4-Scout-17B-16E data",
        "RAY_OBJECT_STORE_MEMORY": "10000000000",
    }
    cluster = {"env": env, "image": f"registry.test:5000/raytrain@sha256:{HEX}", "labels": {"commit": HEX}}
    assert load_job(JOB | {"cluster": cluster}).cluster.env == env


def test_a_stored_job_that_holds_a_secret_opens_without_it():
    stored = yaml.safe_load(job_record.encoded(load_job(JOB), job_record.Record("2026-01-01", {}, {})))
    stored["cluster"]["env"] = {"PGPASSWORD": "hunter2", "NCCL_DEBUG": "WARN"}
    stored["cluster"]["head_patch"] = {"spec": {"containers": [{"env": [{"name": "DB_PASS", "value": "hunter2"}]}]}}
    job, _ = job_record.decoded(yaml_text.dump(stored).encode(), Location.of("job.yaml"))
    assert load_job(job).cluster.env == {"NCCL_DEBUG": "WARN"} and "hunter2" not in repr(job)
