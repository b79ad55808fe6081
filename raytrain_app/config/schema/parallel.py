"""The keys of the job file's `parallel` section."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from raytrain_app.config.schema.fields import COUNT, FLAG, Auto, Count, Names, Section, field
from raytrain_app.errors import counted, either

Seconds = Annotated[float, Field(ge=1, le=10**6)]
Shard = Literal["all", "node", "data", "context", "none"] | Count
Wrap = Literal["block"] | Names | Count
_SECONDS = "a number of seconds from 1 to 1,000,000"


class ParallelSection(Section):
    workers: Auto | Count | Annotated[list[Count], Field(min_length=2, max_length=2)] = field(
        "auto", f"auto, {COUNT}, or a range such as [2, 8]"
    )
    device: Literal["auto", "cpu", "cuda", "xla"] = field("auto", "auto, cpu, cuda or xla")
    context: Count = field(1, COUNT)
    shard: Shard = field("all", "all, node, data, context, none or a number of workers")
    experts: Count = field(1, COUNT)
    wrap: Wrap = field("block", "block, a list of module classes such as [LlamaMLP], or a number of parameters")
    reshard: Auto | bool | Literal["step"] = field("auto", "auto, true, false or step")
    offload: bool = field(False, FLAG)
    threads: Auto | Count = field("auto", f"auto or {COUNT}")
    retries: Annotated[int, Field(ge=0)] = field(3, "a whole number from 0 up")
    wait: Seconds = field(600.0, _SECONDS)
    timeout: Seconds = field(600.0, _SECONDS)

    @model_validator(mode="after")
    def _layout_is_possible(self) -> "ParallelSection":
        if isinstance(self.workers, int):
            problem = self.layout_problem(self.workers)
            if problem:
                raise ValueError(problem)
        if isinstance(self.workers, list) and self.workers != sorted(self.workers):
            raise ValueError(f"parallel.workers: a range is [min, max]; use {sorted(self.workers)}.")
        return self

    def group_sizes(self) -> dict[str, int]:
        """Returns the sizes that have to divide the number of workers, by key."""
        sizes = {"context": self.context, "shard": self.shard, "experts": self.experts}
        return {key: size for key, size in sizes.items() if isinstance(size, int)}

    def layout_problem(self, workers: int) -> str | None:
        """Returns why this layout does not fit `workers`, or None if it fits."""
        for key, size in self.group_sizes().items():
            if workers % size:
                divisors = either(n for n in range(1, min(workers, 4096) + 1) if workers % n == 0)
                return (
                    f"parallel.{key}: {size} does not divide {counted(workers, 'worker')}; "
                    f"use {divisors}, or change parallel.workers."
                )
        return None
