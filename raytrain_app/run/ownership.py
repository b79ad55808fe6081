"""Decides which of a run's files raytrain wrote, since it deletes and replaces no others.

An export's files, a report and a finished run's metrics are ours while they match their manifests. The files that
training is still changing, checkpoints among them, are recognised by their names.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from raytrain_app.run import attempts
from raytrain_app.storage.location import Location
from raytrain_app.storage.manifests import Entry, Manifest, entries_of
from raytrain_app.storage.output_files import NotOursError, not_ours, own_entries

REFERENCE = "reference.npz"
ROW_DIGESTS = "row-digests.bin"
OFFLINE_STEP = ".wandb-step"
STATE_FILES = ("result.json", "metrics.jsonl", "starts.jsonl")  # these get their manifests when the run finishes
DOCUMENTS = ("generations.jsonl", "report.html")  # and these whenever they are written
FILES = (*STATE_FILES, *DOCUMENTS, REFERENCE, ROW_DIGESTS, OFFLINE_STEP)
EXPORTS = ("model", "adapter")
CHECKPOINT = re.compile(rf"step-(\d+)-({attempts.NAME.pattern})")
ROLLOUT = re.compile(r"step-(\d+)\.jsonl")
CARD = "README.md"
PENDING = ".fresh"  # holds the small files of a run that is about to replace this one

# Our own partial files, and what file browsers and NFS leave in any folder.
_LITTER = re.compile(r"\..+\.[0-9a-f]{8}\.partial|\.DS_Store|\.nfs[0-9a-f]+")
_IN_A_CHECKPOINT = re.compile(r"checkpoint\.json|metrics\.jsonl|\.metadata|__[\d_]+\.distcp")
_IN_A_FOLDER = {
    "profiles": re.compile(r"step-\d+\.json\.gz"),
    "rollouts": ROLLOUT,
    "tensorboard": re.compile(r"events\.out\.tfevents\.[^/]+"),
}
OUTPUTS = (*FILES, *EXPORTS, "checkpoints", *_IN_A_FOLDER)  # what training writes in a run's folder

# An export without a manifest is recognised by its model card and its file names.
_CARD_LINE = b"Fine-tuned with raytrain."
_IN_AN_UNLISTED_EXPORT = re.compile(
    r"README\.md|(adapter_|generation_|\w*processor_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|model\.safetensors\.index\.json|(tokenizer|vocab|chat_template\.)[^/]*|[^/]+\.(model|tiktoken|spm)"
    r"|merges\.txt|target_vocab\.json|added_tokens\.json|special_tokens_map\.json|labels\.json"
    r"|additional_chat_templates/[^/]+\.jinja"
)
_ONLY_IN_A_LISTED_EXPORT = "raytrain.json"


@contextmanager
def replacing_export(export: Location, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yields a local folder to fill, which then replaces the export. `check` raises if a newer attempt took over.

    Raises `NotOursError` if the export holds a file that raytrain did not write.
    """
    manifest = Manifest.of(export)
    new: set[Entry] = set()

    def write_manifest(filled: Path) -> None:
        new.update(entries_of(Location.of(filled), Location.of(filled).file_sizes()))
        check()
        old = refuse_to_replace(export)  # again, since writing may have taken long
        manifest.write(old | new)  # the old files stay listed, in case the replacement is interrupted

    check()
    refuse_to_replace(export)
    with export.replacing_folder(write_manifest, check) as folder:
        yield folder
    manifest.write(new)


def rewrite_card(export: Location, card: str) -> None:
    """Replaces the model card of an export that raytrain has just written, unless it has been edited already."""
    manifest = Manifest.of(export)
    file = export / CARD
    if not file.exists() or not manifest.unchanged(export, {CARD: file.info().size}):
        return
    entries = manifest.read() or set()
    new = Entry.of_content(CARD, card.encode())
    manifest.write({*entries, new})
    file.write_bytes(card.encode())
    manifest.write({new, *(entry for entry in entries if entry.name != CARD)})


def export_files(export: Location) -> list[str]:
    """Returns the names that raytrain wrote in the export, whether or not those files have been edited since."""
    sizes = export.file_sizes()
    listed = Manifest.of(export).read()
    if listed is None:
        return sorted(_usual_files(export, sizes))
    return sorted(sizes.keys() & {entry.name for entry in listed})


def export_damage(export: Location) -> str | None:
    """Reads the export in full, and returns why it can't be shown to be as it was written. Its card may be edited."""
    manifest = Manifest.of(export)
    if not manifest.has_hashes():
        return f"{export.name} has no checksums"
    sizes = export.file_sizes()
    listed = manifest.read() or set()
    whole = {entry.name for entry in manifest.unchanged(export, sizes)}
    damaged = {entry.name for entry in listed} - whole - {CARD}
    if not damaged:
        return None
    name = min(damaged)
    return f"{export.name}/{name} {'has changed' if name in sizes else 'is missing'}"


def refuse_to_replace(export: Location) -> set[Entry]:
    """Returns the export's files. Raises `NotOursError` unless raytrain wrote all of them."""
    if export.is_link() or export.info().is_file:
        raise not_ours(export)
    own = _own_files(export)
    for name in sorted(export.file_sizes().keys() - {entry.name for entry in own}):
        if not _LITTER.fullmatch(name):
            raise not_ours(export / name)
    return own


def refuse_to_write(run: Location, fresh: bool) -> None:
    """Raises `NotOursError` if training in the run's folder, or emptying it first, would lose someone else's file."""
    present = run.listing()
    for name in present.keys() & FILES:
        if not present[name].is_file or (run / name).is_link():
            raise not_ours(run / name)
        if name in DOCUMENTS or (fresh and name in STATE_FILES):
            own_entries(run / name, is_in_a_run=True)
    folders = [run]
    if fresh:
        folders += exported_steps(run)
    for folder in folders:
        for name in EXPORTS:
            refuse_to_replace(folder / name)


def delete_file(file: Location) -> None:
    """Deletes one of a run's `FILES`. A file that has been edited is renamed instead, so that its name is free."""
    try:
        own_entries(file, is_in_a_run=True)
    except NotOursError:
        names = (f"edited-{number}-{file.name}" for number in count(1))
        file.move(next(file.parent / name for name in names if not (file.parent / name).exists()))
    file.delete()
    Manifest.of(file).file.delete()


def delete_exports(run: Location) -> None:
    """Deletes raytrain's files from all of a run's exports."""
    steps = exported_steps(run)
    for export in (folder / name for folder in (run, *steps) for name in EXPORTS):
        if export.is_dir() and not export.is_link():
            own = {entry.name for entry in _own_files(export)}
            _delete_matching(export, own.__contains__)
        if not export.exists():
            Manifest.of(export).file.delete()
    for folder in (*steps, run / "exports"):
        delete_if_empty(folder)


def delete_checkpoint(checkpoint: Location) -> None:
    if not checkpoint.is_link():
        (checkpoint / "checkpoint.json").delete()  # first, so that a half-deleted checkpoint is incomplete
        _delete_matching(checkpoint, _IN_A_CHECKPOINT.fullmatch)


def delete_from(folder: Location) -> None:
    """Deletes raytrain's files from a run's `profiles`, `rollouts` or `tensorboard`."""
    if not folder.is_link():
        _delete_matching(folder, _IN_A_FOLDER[folder.name].fullmatch)


def delete_if_empty(folder: Location) -> None:
    if folder.is_local:
        with suppress(OSError):  # which fails if another command has put a file there meanwhile
            Path(folder).rmdir()
    elif not folder.listing():
        folder.delete()


def exported_steps(run: Location) -> list[Location]:
    exports = run / "exports"
    folders = [exports / name for name in exports.listing() if re.fullmatch(r"step-\d+", name)]
    return [folder for folder in folders if folder.is_dir() and not folder.is_link()]


def _delete_matching(folder: Location, is_own: Callable[[str], object]) -> None:
    names = list(folder.file_sizes())
    own = [name for name in names if is_own(name) or _LITTER.fullmatch(name)]
    if own == names:
        folder.delete()
        return
    for name in own:
        (folder / name).delete()


def _own_files(export: Location) -> set[Entry]:
    """Returns the files in the export that are unchanged since raytrain wrote them."""
    sizes = export.file_sizes()
    manifest = Manifest.of(export)
    if manifest.read() is not None:
        return manifest.unchanged(export, sizes)
    if _ONLY_IN_A_LISTED_EXPORT in sizes:  # the manifest is lost, and nothing shows that these files are unchanged
        return set()
    return {Entry(name, sizes[name]) for name in _usual_files(export, sizes)}


def _usual_files(export: Location, sizes: dict[str, int]) -> list[str]:
    if CARD not in sizes or _CARD_LINE not in (export / CARD).read_with(lambda file: file.read(1 << 16)):
        return []
    # A model's own code is copied into its export, whose settings then name it.
    settings = [(export / name).read_bytes() for name in ("config.json", "tokenizer_config.json") if name in sizes]
    has_code = any(b'"auto_map"' in text for text in settings)
    is_usual = _IN_AN_UNLISTED_EXPORT.fullmatch
    return [
        name
        for name in sizes
        if is_usual(name) or name == _ONLY_IN_A_LISTED_EXPORT or (has_code and name.endswith(".py"))
    ]
