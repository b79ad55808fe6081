"""Format 1 as it was written. A stored run is recognised by these values, so they may never change."""

import hashlib

from raytrain_app.model.load.files import find_files
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location
from tests.support.encoding import prepared

JOB_YAML = """\
name: old
storage: /runs
seed: 0
model: {path: org/model, revision: '12e345', config: {}, add_tokens: [], init_from: null, trust_remote_code: false,
  lora: {rank: 16, alpha: 32.0, dropout: 0.0, targets: all-linear}}
data: {train: /data/train.jsonl, eval: null, prompt: '{q}', completion: '{a}', system: null, max_length: 8192,
  max_target_length: auto, overlong: error, shuffle: true}
train: {batch_size: 16, epochs: 1, steps: 6, learning_rate: 2.0e-05, schedule: cosine, warmup: 0.03, weight_decay: 0.0,
  clip_norm: 1.0, precision: fp32, micro_tokens: 2048, recompute: none}
parallel: {workers: 2, device: cpu, context: 1, shard: all, wrap: block, reshard: true, offload: false, threads: 1}
eval: {every: null, metrics: [], max_new_tokens: 128, batch_size: 16}
export: {dtype: auto, merge: true}
record:
  format: 1
  started: '2026-12-25'
  content: {model.path: org/model@12e345, data.train: '96 examples, tokens 0123456789abcdef'}
  versions: {python: 3.11.7, raytrain: 0.1.0}
"""


def test_a_format_1_run_opens_as_itself(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB_YAML)
    (tmp_path / "result.json").write_text('{"format": 1, "steps": 6, "loss": 0.5}')
    folder = RunFolder(Location.of(tmp_path))
    job, record = folder.stored()
    assert (job.train.learning_rate, job.model.revision, record.started) == (2e-5, "12e345", "2026-12-25")
    with folder.claim(job, record):
        assert folder.result().metrics == {"steps": 6, "loss": 0.5}


def test_fingerprints(tmp_path):
    def sha(content):
        return hashlib.sha256(content).digest()

    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2], "labels": [-100, 2]}')
    tokens = bytes.fromhex("0200000000000000 01000000 02000000  0200000000000000 9cffffff 02000000")
    assert prepared(tmp_path / "rows.jsonl").fingerprint == f"1 examples, tokens {sha(tokens).hex()[:16]}"
    (tmp_path / "config.json").write_bytes(b"{}")
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    assert find_files("", str(tmp_path)).fingerprint == f"files {sha(sha(b'{}') + sha(b'weights')).hex()[:16]}"
