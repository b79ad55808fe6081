"""What every section of the job file is built from."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], Field(min_length=1)]
Amount = Annotated[float, Field(ge=0)]
Interval = Count | Annotated[float, Field(gt=0, lt=1)] | Literal["epoch"] | None
INTERVAL = "a number of steps, a fraction of the run below 1, epoch, or null"
COUNT = "a whole number above 0"
FLAG = "true or false"


def steps_in(length: float, steps: int) -> int:
    """Returns a length in steps. Below 1 it is a fraction of the run's `steps`, and is rounded up."""
    return int(length) if length >= 1 else math.ceil(round(length * steps, 6))


def field(default: Any, accepts: str) -> Any:
    """Returns a field whose `description` completes the error message "use ..."."""
    return Field(default, description=accepts)


def where(is_valid: Callable[[Any], bool]) -> AfterValidator:
    def check(value: Any) -> Any:
        if not is_valid(value):
            raise ValueError("not valid")
        return value

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def variants(cls) -> list[type["Section"]]:
        """Returns the classes that a section of this type may have. Only a discriminated union has several."""
        return [cls]

    @classmethod
    def variant_for(cls, given: Mapping[str, Any]) -> type["Section"]:
        """Returns the one of `variants` that these keys choose."""
        return cls
