"""What every section of the job file is built from."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
COUNT = "a whole number above 0"


def field(default: Any, accepts: str) -> Any:
    """Returns a field whose `description` completes the error message "use ..."."""
    return Field(default, description=accepts)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
