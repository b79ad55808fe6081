"""Trains the two stages of docs/serving.md, and compares real servers' replies with those of `raytrain chat`.

    python benchmarks/serving.py FOLDER --converter llama.cpp/convert_hf_to_gguf.py --converter-python PYTHON

`llama-server` and `llama-quantize` must be on the PATH. Stages that are finished in FOLDER are not trained again.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

from openai import OpenAI

PAGE = Path(__file__).parents[1] / "docs/serving.md"
BIN = Path(sys.executable).parent
MODEL = "runs/dpo/model"
QUANTISATIONS = ("Q8_0", "Q4_K_M")

_BAY = {"type": "object", "properties": {"bay": {"type": "string"}}, "required": ["bay"]}
TOOLS = [{"type": "function", "function": {"name": "depth", "description": "Sounds a bay.", "parameters": _BAY}}]
TRAINED = {"Galway": "31", "Cork": "12.5", "Dublin": "8", "Sligo": "17", "Bantry": "40", "Dingle": "26"}
UNSEEN = {"Tralee": "9", "Donegal": "53"}
DIGITS = "Is   12.5\n\n  7 deep?"  # SmolLM2's tokenizer.json and its tokenizer class split this differently


def sounding(bay: str, depth: str) -> list[dict]:
    call = {"type": "function", "function": {"name": "depth", "arguments": {"bay": bay}}}
    return [
        {"role": "user", "content": f"How deep is {bay}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": depth},
        {"role": "assistant", "content": f"{bay} has {depth}<metres>."},
    ]


def musing(question: str) -> list[dict]:
    reply = {"role": "assistant", "reasoning_content": "No bay is named.", "content": "Name a bay."}
    return [{"role": "user", "content": question}, reply]


CHATS = [*(sounding(*each) for each in TRAINED.items()), musing("Hello!"), musing(DIGITS)]
ASKED = [*CHATS[:2], *(sounding(*each) for each in UNSEEN.items()), musing("Hello!")]


def write_inputs() -> None:
    for text, name in re.findall(r"```yaml\n(# (\w+\.yaml)\n.*?)```", PAGE.read_text(), re.DOTALL):
        Path(name).write_text(text)
    refusal = [{"role": "assistant", "content": "I can't tell."}]
    files = {
        "chats.jsonl": [{"messages": chat} for chat in CHATS],
        "pairs.jsonl": [{"prompt": chat[:1], "chosen": chat[1:2], "rejected": refusal} for chat in CHATS[:4]],
    }
    for name, rows in files.items():
        Path(name).write_text("".join(json.dumps(row | {"tools": TOOLS}) + "\n" for row in rows))
    Path("tools.json").write_text(json.dumps(TOOLS))


def run(*command: object, lines: str = "") -> str:
    return subprocess.run(list(map(str, command)), check=True, input=lines, stdout=subprocess.PIPE, text=True).stdout


def trained_prompts() -> list[tuple[list[dict], list[int]]]:
    """Returns the messages before each reply of the first stage, with the ids that the reply was trained after."""
    from raytrain_app import load_job
    from raytrain_app.prepare.run import prepare_run
    from raytrain_app.run.folder import RunFolder

    job = load_job("sft.yaml")
    examples = prepare_run(job, RunFolder.of(job), lambda event: None).train.take(range(len(CHATS)))
    prompts = []
    for example in examples:
        is_target = (example.labels != -100).tolist()
        starts = [at for at in range(1, len(is_target)) if is_target[at] and not is_target[at - 1]]
        prompts += [example.input_ids[:start].tolist() for start in starts]
    histories = [chat[:turn] for chat in CHATS for turn in range(1, len(chat), 2)]
    return list(zip(histories, prompts, strict=True))


def chat_replies() -> list[dict]:
    """Returns the replies that `raytrain chat` prints, in parts."""
    lines = []
    for chat in ASKED:
        lines += [chat[0]["content"], *(f"/tool {result['content']}" for result in chat[2:3]), "/clear"]
    printed = run(BIN / "raytrain", "chat", "runs/dpo", "--tools", "tools.json", lines="\n".join(lines))
    print(printed)
    shape = r"(?:<think>\n(.*)\n</think>\n\n)?(?:<tool_call>\n(.*)\n</tool_call>|(.*))\n"
    return [
        {"reasoning": reasoning, "calls": [json.loads(call)] if call else [], "content": content}
        for reasoning, call, content in re.findall(shape, printed)
    ]


@contextmanager
def server(*command: object) -> Iterator[str]:
    """Starts a server on loopback, and yields its address once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, words = f"http://127.0.0.1:{port}", [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with Path("server.log").open("a") as log, subprocess.Popen(words, stdout=log, stderr=log) as child:
        try:
            while not is_healthy(address):
                if child.poll() is not None:
                    sys.exit(f"{words[0]} has ended; see {log.name}")
                time.sleep(0.5)
            yield address
        finally:
            child.terminate()


def is_healthy(address: str) -> bool:
    try:
        urlopen(f"{address}/health").close()
    except OSError:
        return False
    return True


def post(address: str, body: dict) -> dict:
    with urlopen(Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        return json.load(response)


def as_sent(messages: list[dict]) -> list[dict]:
    """Returns the messages as OpenAI's API has them: a call has an id, and its arguments are JSON text."""
    sent = json.loads(json.dumps(messages))
    for message in sent:
        for call in message.get("tool_calls", ()):
            call["id"], call["function"]["arguments"] = "call0", json.dumps(call["function"]["arguments"])
    return sent


def ask(address: str, messages: list, max_tokens: int = 64):
    with OpenAI(base_url=f"{address}/v1", api_key="none") as client:
        options = {"tools": TOOLS, "temperature": 0, "max_tokens": max_tokens}
        return client.chat.completions.create(model=MODEL, messages=messages, **options)


def served_replies(address: str) -> list[dict]:
    replies = []
    for chat in ASKED:
        history = []
        for said in chat[::2]:
            message = ask(address, [*history, said]).choices[0].message
            history += [said, message]
            functions = [call.function for call in message.tool_calls or ()]
            calls = [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions]
            reasoning = getattr(message, "reasoning_content", None) or ""
            replies.append({"reasoning": reasoning.strip(), "calls": calls, "content": message.content or ""})
    return replies


def llama_prompt(address: str, messages: list[dict]) -> list[int]:
    text = post(f"{address}/apply-template", {"messages": as_sent(messages), "tools": TOOLS})["prompt"]
    return post(f"{address}/tokenize", {"content": text, "add_special": True})["tokens"]


def compare(what: str, found: list, expected: list) -> bool:
    differing = [pair for pair in zip(found, expected, strict=True) if pair[0] != pair[1]]
    print(f"{what}: {len(found) - len(differing)} of {len(found)} are the same", flush=True)
    for served, ours in differing:
        print(f"  server:   {served}\n  raytrain: {ours}")
    return not differing


def check_transformers(prompts: list, replies: list[dict]) -> list[bool]:
    """The server reports no ids. So this checks their number, and the ids of the processor that it loads."""
    from transformers import AutoProcessor

    render = AutoProcessor.from_pretrained(MODEL).apply_chat_template
    rendered = [render(messages, TOOLS, add_generation_prompt=True).input_ids for messages, _ in prompts]
    with server(BIN / "transformers", "serve", MODEL) as address:
        counts = [ask(address, as_sent(messages), 1).usage.prompt_tokens for messages, _ in prompts]
        return [
            compare("AutoProcessor, prompts' ids", rendered, [ids for _, ids in prompts]),
            compare("transformers serve, prompts' lengths", counts, [len(ids) for _, ids in prompts]),
            compare("transformers serve, replies", served_replies(address), replies),
        ]


def check_llama(file: str, prompts: list, replies: list[dict]) -> list[bool]:
    with server("llama-server", "--model", file) as address:
        rendered = [llama_prompt(address, messages) for messages, _ in prompts]
        return [
            compare(f"llama-server {file}, prompts' ids", rendered, [ids for _, ids in prompts]),
            compare(f"llama-server {file}, replies", served_replies(address), replies),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--converter-python", type=Path, required=True, help="a Python with its requirements")
    options = parser.parse_args()
    converter = (options.converter_python.absolute(), options.converter.absolute())
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)

    write_inputs()
    for stage in ("sft", "dpo"):
        if not Path("runs", stage, "result.json").exists():
            run(BIN / "raytrain", "train", f"{stage}.yaml")
    prompts, replies = trained_prompts(), chat_replies()

    run(*converter, MODEL, "--outfile", "model.gguf")
    results = check_llama("model.gguf", prompts, replies)
    for kind in QUANTISATIONS:
        run("llama-quantize", "model.gguf", f"model-{kind}.gguf", kind)
        results += check_llama(f"model-{kind}.gguf", prompts, replies)
    results += check_transformers(prompts, replies)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
