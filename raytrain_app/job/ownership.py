"""Decides which files raytrain wrote, since it deletes and replaces no others.

Most are recognised by their names. An export's files are named like any model's, so a hidden manifest beside the
export lists them.
"""

import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from raytrain_app.job import attempts, status
from raytrain_app.job.errors import JobError
from raytrain_app.job.location import Location

REFERENCE = "reference.npz"
# result.json is deleted first, so that a half-emptied folder never looks finished.
FILES = ("result.json", "metrics.jsonl", "generations.jsonl", "starts.jsonl", "report.html", ".wandb-step", REFERENCE)
EXPORTS = ("model", "adapter")
CHECKPOINT = re.compile(rf"step-(\d+)-({attempts.NAME.pattern})")

# Our own partial files, and what file browsers and NFS leave in any folder.
_LITTER = re.compile(r"\..+\.[0-9a-f]{8}\.partial|\.DS_Store|\.nfs[0-9a-f]+")
_IN_A_CHECKPOINT = re.compile(r"checkpoint\.json|metrics\.jsonl|\.metadata|__[\d_]+\.distcp")
_IN_A_FOLDER = {
    "profiles": re.compile(r"step-\d+\.json\.gz"),
    "tensorboard": re.compile(r"events\.out\.tfevents\.[^/]+"),
}
OUTPUTS = (*FILES, *EXPORTS, "checkpoints", *_IN_A_FOLDER)  # what training writes in a run's folder

# An export without a manifest is recognised by its model card and its file names.
_CARD_LINE = b"Fine-tuned with raytrain."
_IN_AN_UNLISTED_EXPORT = re.compile(
    r"README\.md|(adapter_|generation_|\w*processor_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|model\.safetensors\.index\.json|(tokenizer|vocab|chat_template\.)[^/]*|[^/]+\.(model|tiktoken|spm)"
    r"|merges\.txt|target_vocab\.json|added_tokens\.json|special_tokens_map\.json"
    r"|additional_chat_templates/[^/]+\.jinja"
)


def replacing_export(export: Location, check: Callable[[], None] = lambda: None) -> AbstractContextManager[Path]:
    """Yields a local folder to fill, which then replaces the export. `check` raises if a newer attempt took over.

    Raises `JobError` if the export holds a file that raytrain did not write.
    """

    def write_manifest(filled: Path) -> None:
        check()
        refuse_to_replace(export)  # again, since writing may have taken long
        # The old files stay listed, in case the replacement is interrupted.
        files = {*_own_files(export).items(), *Location.of(filled).file_sizes().items()}
        _manifest_of(export).write_bytes(json.dumps(sorted(files)).encode())

    check()
    refuse_to_replace(export)
    return export.replacing_folder(write_manifest, check)


def rewrite_card(export: Location, card: str) -> None:
    """Replaces the model card of an export that raytrain has just written."""
    refuse_to_replace(export)
    content = card.encode()
    files = {*_own_files(export).items(), ("README.md", len(content))}
    _manifest_of(export).write_bytes(json.dumps(sorted(files)).encode())
    (export / "README.md").write_bytes(content)


def refuse_to_replace(export: Location) -> None:
    """Raises `JobError` unless the export is missing, or raytrain wrote all that it holds."""
    if export.is_link() or export.info().is_file:
        raise _not_ours(export)
    own = _own_files(export)
    for name in export.file_sizes():
        if name not in own and not _LITTER.fullmatch(name):
            raise _not_ours(export / name)


def refuse_to_write(run: Location, fresh: bool) -> None:
    """Raises `JobError` if training in the run's folder, or emptying it first, would lose someone else's file."""
    present = run.listing()
    for name in FILES:
        if name in present and (not present[name].is_file or (run / name).is_link()):
            raise _not_ours(run / name)
    for folder in (run, *(_exported_steps(run) if fresh else ())):
        for name in EXPORTS:
            refuse_to_replace(folder / name)


def delete_outputs(run: Location) -> None:
    """Deletes what a run wrote. `refuse_to_write` must have accepted its folder."""
    for name in FILES:
        (run / name).delete()
    for name in filter(CHECKPOINT.fullmatch, (run / "checkpoints").listing()):
        delete_checkpoint(run / "checkpoints" / name)
    for name in filter(status.FILE.fullmatch, (run / attempts.FOLDER).listing()):
        (run / attempts.FOLDER / name).delete()
    for name in _IN_A_FOLDER:
        delete_from(run / name)
    steps = _exported_steps(run)
    for export in (folder / name for folder in (run, *steps) for name in EXPORTS):
        export.delete()
        _manifest_of(export).delete()
    for folder in (*steps, run / "exports", run / "checkpoints"):
        delete_if_empty(folder)


def delete_checkpoint(checkpoint: Location) -> None:
    if not checkpoint.is_link():
        (checkpoint / "checkpoint.json").delete()  # first, so that a half-deleted checkpoint is incomplete
        _delete_matching(checkpoint, _IN_A_CHECKPOINT)


def delete_from(folder: Location) -> None:
    """Deletes raytrain's files from a run's `profiles` or `tensorboard`."""
    if not folder.is_link():
        _delete_matching(folder, _IN_A_FOLDER[folder.name])


def delete_if_empty(folder: Location) -> None:
    if not folder.is_link() and not folder.listing():
        folder.delete()


def _delete_matching(folder: Location, pattern: re.Pattern[str]) -> None:
    names = list(folder.file_sizes())
    own = [name for name in names if pattern.fullmatch(name) or _LITTER.fullmatch(name)]
    for target in [folder] if own == names else [folder / name for name in own]:
        target.delete()


def _own_files(export: Location) -> dict[str, int]:
    """Returns the size of each file in the export that is unchanged since raytrain wrote it."""
    sizes = export.file_sizes()
    if not sizes:
        return {}
    with suppress(FileNotFoundError, ValueError, TypeError):
        listed = {(name, size) for name, size in json.loads(_manifest_of(export).read_bytes())}
        return dict(sizes.items() & listed)
    if "README.md" not in sizes or _CARD_LINE not in (export / "README.md").read_with(lambda file: file.read(1 << 16)):
        return {}
    # A model's own code is copied into its export, whose settings then name it.
    settings = [(export / name).read_bytes() for name in ("config.json", "tokenizer_config.json") if name in sizes]
    has_code = any(b'"auto_map"' in text for text in settings)
    own = (name for name in sizes if _IN_AN_UNLISTED_EXPORT.fullmatch(name) or (has_code and name.endswith(".py")))
    return {name: sizes[name] for name in own}


def _exported_steps(run: Location) -> list[Location]:
    exports = run / "exports"
    folders = [exports / name for name in exports.listing() if re.fullmatch(r"step-\d+", name)]
    return [folder for folder in folders if folder.is_dir() and not folder.is_link()]


def _manifest_of(export: Location) -> Location:
    return export.parent / f".{export.name}.files"


def _not_ours(file: Location) -> JobError:
    return JobError(
        f"{file}: this would be deleted, and raytrain did not write it, or it has changed since; "
        "move it elsewhere and run the command again."
    )
