"""A loopback server with the endpoints of vLLM 0.36 that raytrain uses, around a plain `transformers` model.

It imports nothing of raytrain, and reads adapters without peft. Its weights are always rounded to bf16. It computes in
bf16 too, unless it is told to use fp32, which is many times as fast on a CPU without bf16 instructions.

    python -m tests.support.vllm_server MODEL --port 8000 --compute fp32
"""

import argparse
import hashlib
import json
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, SimpleQueue

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

_SECONDS_TO_GATHER = 0.005  # of silence, after which the requests that have come form a batch
_MOST_IN_A_BATCH = 64


class Refused(Exception):
    """The arguments are a status and a message."""


@dataclass
class Reply:
    body: dict
    generator: torch.Generator
    result: Future = field(default_factory=Future)
    tokens: list = field(default_factory=list)
    values: list = field(default_factory=list)

    @property
    def finish(self):
        if self.tokens and self.tokens[-1] in self.body["stop_token_ids"]:
            return "stop"
        return "length" if len(self.tokens) == self.body["max_tokens"] else None

    def draw(self, logits, reports_raw):
        body = self.body
        scores = logits.float()[None].clone()
        for token, bias in (body["logit_bias"] or {}).items():
            scores[0, int(token)] += bias
        if body["temperature"]:
            scores = scores / body["temperature"]
            if body["top_k"] > 0:
                scores = TopKLogitsWarper(body["top_k"])(None, scores)
            if body["top_p"] < 1:
                scores = TopPLogitsWarper(body["top_p"])(None, scores)
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=self.generator))
        else:
            token = int(scores.argmax())
        self.tokens.append(token)
        self.values.append(float((logits.float() if reports_raw else scores[0]).log_softmax(-1)[token]))


class LoopbackVllm:
    """Serves on a thread until it is closed. A test may set the attributes that make it misbehave."""

    def __init__(self, model, port=0, compute=torch.bfloat16, api_key=None, max_model_len=2048):
        self.name = str(model)
        self.compute = compute
        self.api_key = api_key
        self.max_model_len = max_model_len
        self.requests = []  # each path and body
        self.on_request = lambda path, body: None
        self.ignores_updates = False
        self.reports_raw = False  # as without --logprobs-mode processed_logprobs
        self.has_dev_mode = True
        self.is_down = False
        self._lock = threading.RLock()
        self._waiting = SimpleQueue()
        self.restart()
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.vllm = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        threading.Thread(target=self._run_batches, daemon=True).start()

    def restart(self):
        """Comes back as it started: with the first weights, no label and no adapter."""
        with self._lock:
            self.model = self._load(self.name)
            self.label = "default"
            self.adapters = {}
            self.is_down = False

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._waiting.put(None)

    def answer(self, path, body):
        for_anyone = {
            "/health": lambda: "",
            "/v1/models": lambda: {"data": [{"id": name} for name in (self.name, *self.adapters)]},
            "/v1/completions": lambda: self._complete(body),
            "/v1/load_lora_adapter": lambda: self._load_adapter(**body),
            "/v1/unload_lora_adapter": lambda: self._unload_adapter(**body),
        }
        in_dev_mode = {
            "/collective_rpc": lambda: {"results": [getattr(self, body["method"])(**body["kwargs"])]},
            "/reset_prefix_cache": lambda: {"success": True},
            "/update_weight_version": lambda: self._set_label(**body),
            "/weight_info": lambda: {"weight_version": self.label},
            "/weight_checker": lambda: {"checksums": self._checksums()},
        }
        routes = for_anyone | (in_dev_mode if self.has_dev_mode else {})
        if path not in routes:
            raise Refused(404, "Not Found")
        return routes[path]()

    def reload_weights(self, weights_path):
        loaded = self._load(weights_path)
        with self._lock:
            if not self.ignores_updates:
                self.model.load_state_dict(loaded.state_dict())

    def _load(self, path):
        model, found = AutoModelForCausalLM.from_pretrained(path, dtype=self.compute, output_loading_info=True)
        if found["missing_keys"]:
            raise Refused(500, f"weights were not initialized from checkpoint: {found['missing_keys']}")
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.bfloat16().to(self.compute)
        return model.eval()

    def _set_label(self, new_version):
        self.label = new_version
        return {"success": True, "new_version": new_version}

    def _checksums(self):
        named = self.model.named_parameters()
        return {name: hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest() for name, tensor in named}

    def _load_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refused(400, f"The lora adapter '{lora_name}' has already been loaded.")
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        tensors = load_file(Path(lora_path, "adapter_model.safetensors"))
        if config["use_dora"] or config["modules_to_save"] or any(".lora_" not in key for key in tensors):
            raise Refused(500, "vLLM does not support this adapter.")
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
        layers = {}
        for key in (key for key in tensors if key.endswith(".lora_A.weight")):
            pair = (tensors[key], scale * tensors[key.replace("lora_A", "lora_B")])
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            layers[layer] = [matrix.bfloat16().to(self.compute) for matrix in pair]
        if self.ignores_updates:
            layers = next(reversed(self.adapters.values()), {})
        self.adapters[lora_name] = layers
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def _unload_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Refused(404, f"The lora adapter '{lora_name}' cannot be found.")
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def _complete(self, body):
        if body["model"] not in (self.name, *self.adapters):
            raise Refused(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len:
            raise Refused(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        reply = Reply(body, torch.Generator().manual_seed(body["seed"]))
        self._waiting.put(reply)
        label = reply.result.result()
        choice = {
            "index": 0,
            "text": "",
            "finish_reason": reply.finish,
            "prompt_token_ids": body["prompt"],
            "token_ids": reply.tokens,
            "logprobs": {"token_logprobs": reply.values},
            "weight_versions": [{"version": label, "start": 0, "end": len(reply.tokens)}],
        }
        return {"model": body["model"], "choices": [choice], "usage": {}}

    def _run_batches(self):
        for first in iter(self._waiting.get, None):
            batch = [first]
            with suppress(Empty):
                while len(batch) < _MOST_IN_A_BATCH:
                    batch.append(self._waiting.get(timeout=_SECONDS_TO_GATHER))
            if None in batch:
                return
            for name in {reply.body["model"] for reply in batch}:
                replies = [reply for reply in batch if reply.body["model"] == name]
                try:
                    label = self._generate_with(name, replies)
                    for reply in replies:
                        reply.result.set_result(label)
                except Exception as error:
                    for reply in replies:
                        reply.result.set_exception(error)

    def _generate_with(self, name, replies):
        with self._lock:
            layers = {} if name == self.name else self.adapters[name]
            hooks = [
                self.model.get_submodule(layer).register_forward_hook(
                    lambda _, inputs, output, a=a, b=b: output + inputs[0] @ a.T @ b.T
                )
                for layer, (a, b) in layers.items()
            ]
            try:
                self._generate(replies)
            finally:
                for hook in hooks:
                    hook.remove()
            return self.label

    @torch.no_grad()
    def _generate(self, replies):
        """Reads each distinct prompt once, padded on the left, and then adds a token to every reply in each pass."""
        prompts = list(dict.fromkeys(tuple(reply.body["prompt"]) for reply in replies))
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        rows = [prompts.index(tuple(reply.body["prompt"])) for reply in replies]
        cache = None
        while True:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.model(
                ids,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            for row, reply in zip(rows, replies, strict=True):
                reply.draw(output.logits[row, -1], self.reports_raw)
            going = [row for row, reply in zip(rows, replies, strict=True) if not reply.finish]
            replies = [reply for reply in replies if not reply.finish]
            if not replies:
                return
            cache = output.past_key_values
            cache.reorder_cache(torch.tensor(going))
            mask = torch.nn.functional.pad(mask[going], (0, 1), value=1)
            ids = torch.tensor([reply.tokens[-1:] for reply in replies])
            rows = range(len(replies))


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Ignores a client that has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        vllm = self.server.vllm
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content) if content else None
        vllm.requests.append((self.path, body))
        vllm.on_request(self.path, body)
        status, answer = (503, "") if vllm.is_down else self._answer(vllm, body)
        if vllm.is_down:
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def _answer(self, vllm, body):
        is_guarded = vllm.api_key and self.path.startswith("/v1")
        if is_guarded and self.headers.get("Authorization") != f"Bearer {vllm.api_key}":
            return 401, {"error": "Unauthorized"}
        try:
            return 200, vllm.answer(self.path, body)
        except Exception as error:
            status, message = error.args if isinstance(error, Refused) else (500, repr(error))
            return status, {"error": {"message": message, "code": status}}

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--compute", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    server = LoopbackVllm(given.model, given.port, torch.float32 if given.compute == "fp32" else torch.bfloat16)
    print(server.url, flush=True)
    while True:
        time.sleep(60)
        server.requests.clear()


if __name__ == "__main__":
    main()
