"""Tools and environments as users write them for TRL. An episode's process imports this."""

import asyncio
import os
import random
import subprocess
import threading
import time
from pathlib import Path

import psutil


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str, seconds: float = 0) -> str:
    """Repeats a text.

    Args:
        text: The text.
        seconds: How long to wait first.
    """
    await asyncio.sleep(seconds)
    return text


def misbehave(how: str) -> str:
    """Goes wrong.

    Args:
        how: In which way.
    """
    if how == "exit":
        os._exit(1)
    if how == "hang":
        time.sleep(600)
    if how == "long":
        return "a" * 10**6 + "end"
    if how == "leak":
        misbehave.kept = bytearray(b"x") * (300 << 20)
    return str(subprocess.Popen(["sleep", "600"]).pid)


def undocumented(x):
    return x


class Counting:
    """Has a random target, and asks once whether the model is sure."""

    def reset(self, level, marks=None, **row):
        self.lock = threading.Lock()  # which can't be pickled
        self.total, self.target, self.responses = 0, random.randrange(1, 1000), 0
        self.level, self.mark = level, marks and Path(marks, str(os.getpid()))
        if level < 0:
            raise ValueError("no such level")
        if self.mark:
            self.mark.write_text("open")
        return f" Reach {self.target}."

    def step(self, by: int) -> int:
        """Adds to the total.

        Args:
            by: How much.
        """
        self.total += by
        return self.total

    def respond(self, reply):
        self.responses += 1
        return "Sure?" if self.responses == 1 else None

    def get_reward(self):
        return self.level * ((self.total + self.target) % 5)

    def close(self):
        if self.mark:
            self.mark.write_text("closed")


class Fragile(Counting):
    def crash(self) -> str:
        """Ends the process."""
        os._exit(1)


def by_total(completions, environments, **kwargs):
    assert all(isinstance(each, Counting) for each in environments)
    return [each.total + len(messages) / 100 for each, messages in zip(environments, completions, strict=True)]


def by_messages(completions, **kwargs):
    return [len(messages) + len(messages[-1]["content"]) / 100 for messages in completions]


class Located:
    """Names the process that started the one which it was forked from."""

    def reset(self, **row):
        return psutil.Process(os.getppid()).parent().cmdline()[0]
