"""Random sequences of commands, failures and a user's edits in one storage, and what must hold after each of them.

The commands are the real ones, run in this process as under torchrun with one worker. A failure is either a storage
error, or a kill: from a random write on, nothing more is written, so no handler can tidy up.
"""

import contextlib
import errno
import io
import json
import os
import random
import shutil
import sys
import threading
from collections import Counter
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file

from raytrain_app import RaytrainError, api
from raytrain_app.prepare import model as model_checks
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.run import status
from raytrain_app.storage.location import Location
from raytrain_app.tools.operating import cleaning
from raytrain_app.training.checkpoints import store
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import ranks
from tests.support.jobs import LORA, job_dict
from tests.support.models import save_model

RUNS = ("first", "second")
OUTPUTS = ("predicted.jsonl", "replies.jsonl")
_WRITING_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


class Killed(BaseException):
    pass


class Failures:
    """Counts the writes inside a folder, and makes one of them fail."""

    def __init__(self, folder):
        self.folder, self.left, self.is_kill, self.has_failed = str(folder), None, False, False
        sys.addaudithook(self._on_event)

    def _on_event(self, event, args):
        if self.left is not None and (event in _WRITING_EVENTS or (event == "open" and "w" in str(args[1]))):
            self.before_writing(args[0])

    def before_writing(self, path):
        if self.left is None or not str(path).startswith(self.folder):
            return
        self.left -= 1
        if self.left == 0 or (self.left < 0 and self.is_kill):
            self.has_failed = True
            raise Killed if self.is_kill else OSError(errno.ENOSPC, "No space left on device")

    def guarding(self, method):
        """pyarrow deletes and moves files without Python's knowledge."""

        def guarded(location, *args):
            self.before_writing(location)
            return method(location, *args)

        return guarded


class Sequence:
    def __init__(self, root, job, failures, seed):
        self.root, self.job, self.failures, self.chance = root, job, failures, random.Random(seed)
        self.own = {}  # the content of each file that the user has written
        self.steps, self.counts = [], Counter()

    def run(self, length):
        commands = [
            self.train,
            self.fresh,
            self.predict,
            self.evaluate,
            self.export,
            self.clean,
            self.report,
            self.audit,
        ]
        for _ in range(length):
            for _ in range(self.chance.choice([0, 1, 1, 2])):
                self.chance.choice([self.add, self.edit, self.truncate])()
            self.command(self.chance.choices(commands, [2, 3, 2, 1, 2, 3, 1, 1])[0], self.chance.choice(RUNS))

    def command(self, command, name):
        before = {each: self.weights_of(each) for each in RUNS}
        known = set(self.root.glob(f"runs/{name}/checkpoints/*"))
        fails_at = self.chance.randint(1, self.chance.choice([8, 40, 150])) if self.chance.random() < 0.4 else None
        self.failures.is_kill, self.failures.has_failed = self.chance.random() < 0.6, False
        outcome, threads = "done", set(threading.enumerate())
        self.failures.left = fails_at
        try:
            command(name)
        except RaytrainError as error:
            outcome = f"refused: {error}"
        except (Killed, Exception):
            assert self.failures.has_failed, self.steps
        finally:
            for thread in set(threading.enumerate()) - threads:  # a save that goes on in the background
                thread.join(0.5 if self.failures.has_failed else 0)
            self.failures.left = None
            ranks._destroy_groups()
        if self.failures.has_failed:
            outcome = f"{'killed' if self.failures.is_kill else 'failed'}: at write {fails_at}"
        self.steps.append(f"{command.__name__} {name}: {outcome}")
        self.counts[outcome.partition(":")[0]] += 1

        for path, content in self.own.items():
            assert path.exists() and path.read_bytes() == content, (f"{path} is lost", self.steps)
        new_checkpoints = [each for each in self.root.glob(f"runs/{name}/checkpoints/*") if each not in known]
        may_be_replaced = command == self.fresh and any((each / "checkpoint.json").exists() for each in new_checkpoints)
        for each in RUNS:
            (checkpoint_before, export_before), (checkpoint, export) = before[each], self.weights_of(each)
            if each == name and may_be_replaced:
                continue
            is_cleaned = command == self.clean and export
            assert checkpoint or not checkpoint_before or is_cleaned, (f"{each} can't be exported now", self.steps)
            has_trained = each == name and command == self.train
            is_kept = (export_before or checkpoint_before) in (None, export, checkpoint)
            assert is_kept or (has_trained and not export_before), (f"{each} has lost its weights", self.steps)

    def weights_of(self, name):
        """Returns digests of the weights that `raytrain export` gives now and of a whole export. Either may be None."""
        run = self.root / "runs" / name
        exports = (self._digest(folder) for folder in (run, run / "exports/step-2"))
        # Exporting takes time, so it is repeated only when a file that it reads has changed.
        read = [*run.glob("checkpoints/*/*"), *run.glob("*job.yaml")]
        read += self.root.glob("runs/first/model/*") if name == "second" else []
        read += self.root.glob("runs/first/result.json") if name == "second" else []
        key = tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(read) if path.is_file())
        if key not in _DIGESTS:
            scratch = self.root.parent / "scratch"
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(RaytrainError):
                export_checkpoint(str(run), [], None, str(scratch), lambda _: None)
            _DIGESTS[key] = self._digest(scratch)
        return _DIGESTS[key], next(filter(None, exports), None)

    def _digest(self, folder):
        weights, tokenizer = folder / "model/model.safetensors", folder / "model/tokenizer.json"
        with contextlib.suppress(OSError, ValueError, SafetensorError):
            if weights not in self.own and json.loads(tokenizer.read_bytes()):
                return sum(tensor.double().abs().sum().item() for tensor in load_file(weights).values())
        return None

    def train(self, name, *more, fresh=False):
        stage = [LORA, f"model.init_from={self.root}/runs/first"] if name == "second" else []
        return api.train(self.job, [f"name={name}", *stage, *more], fresh=fresh)

    def fresh(self, name):
        self.train(name, *self.chance.choice([[], [], ["seed=1"], ["seed=2"], ["eval.best=typo"]]), fresh=True)

    def predict(self, name):
        api.predict(self.root / "runs" / name, self.job["data"]["train"], self.root / OUTPUTS[0])

    def evaluate(self, name):
        settings = [f"data.eval={self.job['data']['train']}", "eval.metrics=[exact_match]"]
        api.evaluate(str(self.root / "runs" / name), settings, self.root / OUTPUTS[1])

    def audit(self, name):
        api.audit(self.root / "runs" / name, output=self.root / OUTPUTS[0], cleaned=self.root / OUTPUTS[1])

    def export(self, name):
        export_checkpoint(str(self.root / "runs" / name), [], None, None, lambda _: None)

    def report(self, name):
        write_report([str(self.root / "runs" / name)], None)

    def clean(self, _):
        cleaning.delete(cleaning.find_leftovers(str(self.root / "runs"), lambda _: None), lambda _: None)

    def add(self):
        folders = [path for path in self.root.glob("runs/*/**/") if "/." not in str(path.relative_to(self.root))]
        paths = [self.root / name for name in OUTPUTS]
        paths += [self.chance.choice(folders) / name for name in ("notes.txt", "model.gguf")] if folders else []
        path = self.chance.choice(paths)
        if not path.exists():
            self._write(path, b'{"prompt": "mine", "text": "mine", "references": [], "prediction": "mine"}\n')

    def edit(self):
        """Changes one byte, which leaves the size as it was."""
        for path in self._one_of("*.jsonl", "runs/*/report.html", "runs/**/model/*", "runs/**/adapter/*"):
            content = path.read_bytes()
            self._write(path, content[:-1] + bytes([content[-1] ^ 42]) if content else b"mine")

    def truncate(self):
        for path in self._one_of(
            "runs/*/model/model.safetensors", "runs/*/model/tokenizer.json", "runs/*/checkpoints/*/*"
        ):
            self.steps.append(f"truncate {path}")
            if path not in self.own and path.stat().st_size:
                os.truncate(path, path.stat().st_size // 2)

    def _one_of(self, *patterns):
        paths = sorted(path for path in self.root.glob(self.chance.choice(patterns)) if path.is_file())
        return self.chance.sample(paths, min(1, len(paths)))

    def _write(self, path, content):
        self.steps.append(f"write {path}")
        path.write_bytes(content)
        self.own[path] = content


_DIGESTS = {}


def run_sequences(folder, seeds, length):
    """Returns how the commands ended. Call it in a process of its own, which it makes a torchrun worker."""
    torch.set_num_threads(1)
    os.environ.update(_TORCHRUN, MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="0", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=0, world_size=1)
    root = folder / "work"
    rows = [{"prompt": "sky?", "completion": "blue"}]
    job = job_dict(folder, save_model(folder / "base", "llama", num_hidden_layers=1), rows)
    job["train"] |= {"steps": 2, "batch_size": 1}
    job |= {"storage": str(root / "runs"), "checkpoint": {"every": 1}, "eval": {"max_new_tokens": 1}}
    failures, counts = Failures(root), Counter()
    with contextlib.ExitStack() as stack:
        for target, name, value in [
            (Location, "delete", failures.guarding(Location.delete)),
            (Location, "move", failures.guarding(Location.move)),
            (status, "SECONDS_TO_BE_MISSED", 0),  # commands run one at a time, so every earlier one has ended
            (store.time, "sleep", lambda _: None),
            (model_checks, "why_not_packable", lambda *_: None),  # a second of probing, which has its own tests
            (ranks.mesh, "DeviceMesh", ranks._kept_mesh),
            (threading, "excepthook", lambda _: None),
            (os, "fsync", lambda _: None),
        ]:
            stack.enter_context(patch.object(target, name, value))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        starts = []
        for name in RUNS:  # every sequence begins with one finished run, or with two
            Sequence(root, job, failures, 0).train(name)
            starts.append(shutil.copytree(root, folder / f"with-{name}"))
        for seed in seeds:
            shutil.rmtree(root)
            shutil.copytree(starts[seed % 2], root)
            sequence = Sequence(root, job, failures, seed)
            sequence.steps.append(f"seed {seed}")
            sequence.run(length)
            counts += sequence.counts
    return counts
