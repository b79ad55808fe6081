"""The keys of the job file's `data` section."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, model_validator

from raytrain_app.config.schema.fields import COUNT, FLAG, Auto, Count, Names, Section, Text, field

_TEMPLATE = 'a template in quotes, such as "{question}"'
FORM_KEYS = ("prompt", "completion", "text", "messages")
MOST_REPEATS = 1000
LABELLING_KEYS = ("chosen", "rejected", "label", "text_pair")


class RowReading(Section):
    """The keys that say how a row is read. The `data` section sets them for all sources, and a source for itself."""

    prompt: Text | None = field(None, _TEMPLATE)
    completion: Text | None = field(None, _TEMPLATE)
    text: Text | None = field(None, _TEMPLATE)
    text_pair: Text | None = field(None, _TEMPLATE)
    messages: Text | None = field(None, "the name of the column that holds the chat")
    system: str | None = field(None, 'text in quotes, "" for none, or null')
    references: Text | None = field(None, "the name of a column that holds a list of right answers")
    chosen: Text | None = field(None, _TEMPLATE)
    rejected: Text | None = field(None, _TEMPLATE)
    label: Text | None = field(None, _TEMPLATE)
    image: Text | None = field(None, "the name of the column that holds the image, or a list of images")
    image_root: Text | None = field(None, "the folder or URI in which the paths of images start")
    ignore: list[Text] | None = field(None, "a list of the columns to leave unused, such as [reasoning]")

    def refuse_several_forms(self, key: str) -> None:
        half = "prompt" if self.prompt else "completion"  # these two keys make one form
        forms = [name for name in (half, "text", "messages") if getattr(self, name)]
        if len(forms) > 1:
            raise ValueError(f"{key}.{forms[1]}: {key}.{forms[0]} already says how to read a row; keep one of the two.")


class _SourceRows(Section):
    path: Text = field(..., "a file, folder, glob, URI or hub data set")
    config: Text | None = field(None, "the name of one of the data set's configurations")
    split: Text | None = field(None, 'the name of one of the data set\'s splits, or a slice such as "train[:10%]"')
    revision: Text | None = field(None, "a branch, tag or commit of the hub data set, in quotes")
    format: Literal["auto", "json", "jsonl", "csv", "tsv", "parquet", "xlsx", "text", "lines", "images"] = field(
        "auto", "auto, json, jsonl, csv, tsv, parquet, xlsx, text, lines or images"
    )
    columns: Names | None = field(None, "a list such as [question, answer]")
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = field(None, 'one character, such as ";"')
    encoding: Text | None = field(None, "the name of an encoding, such as shift_jis")
    sheet: Text | None = field(None, "the name of one of the workbook's sheets")
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")] | None = field(
        None, "a name made of up to 64 letters, digits, dots, dashes and underscores"
    )
    repeat: Annotated[float, Field(gt=0, le=MOST_REPEATS)] = field(1.0, f"a number above 0, up to {MOST_REPEATS:,}")
    limit: Annotated[int, Field(gt=0, lt=2**62)] | None = field(None, f"{COUNT}, or null")


class SourceSection(RowReading, _SourceRows):
    """One source: which rows to take, and how to read them. The last base's keys are written first."""


Sources = Text | SourceSection | Annotated[list[Text | SourceSection], Field(min_length=1)]


_SOURCES = "a file, folder, glob, URI or hub data set, a mapping such as {path: org/name, split: test}, or a list"


class _DataSources(Section):
    train: Sources = field(..., _SOURCES)
    eval: Sources | None = field(None, _SOURCES)
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = field(None, "a number between 0 and 1, such as 0.05")


class DataSection(RowReading, _DataSources):
    targets: Literal["replies", "last", "all"] = field("replies", "replies, last or all")
    special_tokens: Literal["error", "keep", "text"] = field("error", "error, keep or text")
    reasoning: Literal["auto", "inline", "drop"] = field("auto", "auto, inline or drop")
    chat_template: Text | None = field(None, "chatml, a Jinja file, or the template itself")
    chat_template_args: dict[str, JsonValue] = field({}, "a mapping such as {enable_thinking: false}")
    bad_rows: Literal["error", "skip"] = field("error", "error or skip")
    max_length: Auto | Count = field("auto", f"auto or {COUNT}")
    max_target_length: Auto | Count = field("auto", f"auto or {COUNT}")
    overlong: Literal["error", "drop", "truncate"] = field("error", "error, drop or truncate")
    shuffle: bool = field(True, FLAG)
    augment: list[Literal["crop", "flip"]] = field([], "a list out of [crop, flip]")

    def is_set_anywhere(self, key: str) -> bool:
        """Tells whether this key of `RowReading` is set for all sources, or for any one."""
        return any(getattr(reading, key) for reading in (self, *listed(self.train), *listed(self.eval)))

    @model_validator(mode="after")
    def _one_of_each(self) -> "DataSection":
        if self.eval and self.eval_fraction:
            raise ValueError("data.eval_fraction: data.eval already names the eval set; keep one of the two.")
        self.refuse_several_forms("data")
        for part in ("train", "eval"):
            sources = listed(getattr(self, part))
            for index, source in enumerate(sources):
                key = f"data.{part}[{index}]" if len(sources) > 1 else f"data.{part}"
                source.refuse_several_forms(key)
                if part == "eval" and source.repeat != 1:
                    raise ValueError(f"{key}.repeat: evaluation counts each row once; use limit to take fewer rows.")
        return self


def listed(sources: Sources | None) -> list[SourceSection]:
    if not sources:
        return []
    items = sources if isinstance(sources, list) else [sources]
    return [SourceSection(path=item) if isinstance(item, str) else item for item in items]
