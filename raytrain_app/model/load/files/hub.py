"""Models on the Hugging Face hub, pinned to one commit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors

from raytrain_app.errors import JobError, RunError, first_line
from raytrain_app.model.load.files.folder import FileKind, Files, choose_files, files_in, listed_weights
from raytrain_app.storage.hub_retries import retrying
from raytrain_app.storage.location import Location

_NESTED = "*/*[!a]"  # every file in a subfolder but for *.jinja, the named chat templates


class HubFiles(Files):
    def fetch(self, names: Sequence[str]) -> Path:
        # The hub's cache locks each file, so a node downloads it once however many workers ask.
        def download(name: str) -> str:
            return retrying(self.location, lambda: hf.hf_hub_download(self.location, name, revision=self.revision))

        try:
            with ThreadPoolExecutor(4) as pool:
                return Path(list(pool.map(download, names))[-1]).parent
        except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            raise RunError(
                f"Can't download {self.location} ({first_line(error)}). "
                "Every node needs to reach the hub, with HF_TOKEN set if the model is gated."
            ) from None


def hub_files(key: str, name: str, kind: FileKind, revision: str | None) -> Files:
    patterns = list(kind.small_files)
    download = partial(hf.snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns=_NESTED)
    try:
        folder = Path(retrying(name, download))
        commit = folder.name
        names = set(files_in(Location.of(folder)))

        def read(file: str) -> bytes:
            return (folder / file).read_bytes()

        weights = listed_weights(kind, names, read)
        # A gated model's small files may be cached or public, so ask for the weights themselves.
        uncached = [w for w in weights if not isinstance(hf.try_to_load_from_cache(name, w, revision=commit), str)]
        if uncached:
            retrying(name, lambda: hf.get_hf_file_metadata(hf.hf_hub_url(name, uncached[0], revision=commit)))
    except RunError:
        raise
    except errors.GatedRepoError:
        raise JobError(
            f"{key}: {name} is gated and you have no access; accept its terms at "
            f"https://huggingface.co/{name}, then set HF_TOKEN here and on every node."
        ) from None
    except errors.RevisionNotFoundError:
        raise JobError(f"model.revision: {name} has no revision {revision}; use a branch, tag or commit.") from None
    except errors.RemoteEntryNotFoundError:
        raise JobError(
            f"{key}: {name} has no safetensors weights; save them to a folder with save_pretrained and give that."
        ) from None
    except Exception as error:  # the client's HTTP library has errors of its own
        raise JobError(
            f"{key}: {name} is not a folder, and the hub does not serve it ({first_line(error)}); "
            "check the name and the network, and set HF_TOKEN if it is private."
        ) from None
    small, weights = choose_files(key, name, kind, names | set(weights), read)
    return HubFiles(name, small, weights, f"{name}@{commit}", commit)
