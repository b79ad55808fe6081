"""Input past a limit, through a whole `raytrain` command: the seconds and memory that refusing it takes.

Each command may allocate 1 GB more than it holds once it has started. This needs Linux.
Give words as arguments to run only the cases whose names hold one of them.
"""

import gzip
import json
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from common import SMOL
from openpyxl import Workbook
from PIL import Image
from pyarrow import parquet

LINE = [b"x" * 1_000_000] * 1000
NEWLINES = [b"\n" * (1 << 20)] * 4096
FILES = {
    "line.jsonl": [b'{"text": "', *LINE, b'"}\n'],
    "line.jsonl.gz": [b'{"text": "', *LINE, b'"}\n'],
    "line.csv": [b"prompt,completion\nq,", *LINE, b"\n"],
    "line.txt": LINE,
    "deep.jsonl": [b'{"a":' * 100_000, b"1", b"}" * 100_000],
    "objects.jsonl": [b'{"text": [', *[b"{}," * (1 << 20)] * 20, b"{}]}\n"],
    "newlines.jsonl.gz": NEWLINES,
}
SHEETS = {
    "far-row.xlsx": '<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>',
    "wide-row.xlsx": f"<row>{'<c/>' * 8_000_000}</row>",
}
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAPPED = """
import atexit, resource, time
from pathlib import Path
from raytrain_app.cli.main import main

def status(name):
    return 1024 * int(Path("/proc/self/status").read_text().partition(name + ":")[2].split()[0])

resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 10**9, resource.RLIM_INFINITY))
at_start = status("VmRSS")
atexit.register(lambda: print(
    f"{time.process_time():.1f} s of CPU, {(status('VmHWM') - at_start) / 1e6:,.0f} MB beyond start-up"
))
main()
"""


def data_files(folder: Path) -> Iterator[str]:
    for name, parts in FILES.items():
        if not is_chosen(name):
            continue
        with gzip.open(folder / name, "wb", 1) if name.endswith(".gz") else (folder / name).open("wb") as file:
            file.writelines(parts)
        yield name
    repeated = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 1000, ["x" * (16 << 20)])})
    for codec in ("zstd", "snappy"):
        name = f"dictionary-{codec}.parquet"
        parquet.write_table(repeated, folder / name, compression=codec, store_schema=False, write_statistics=False)
        yield name
    for name, rows in SHEETS.items():
        write_workbook(folder / name, rows)
        yield name


def write_workbook(path: Path, rows: str) -> None:
    Workbook().save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    parts["xl/worksheets/sheet1.xml"] = f'<worksheet xmlns="{namespace}"><sheetData>{rows}</sheetData></worksheet>'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)


def is_chosen(name: str) -> bool:
    return not sys.argv[1:] or any(word in name for word in sys.argv[1:])


def commands(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields each case's name and arguments, once its files are written."""
    job = folder / "job.yaml"

    def train(source: object, model: str = SMOL) -> list[str]:
        job.write_text(json.dumps({"storage": str(folder), "model": {"path": model}, "data": {"train": source}}))
        return ["train", str(job)]

    def with_images(images: list[str]) -> list[str]:
        (folder / "images.jsonl").write_text(json.dumps({"prompt": "What?", "completion": "Ink.", "images": images}))
        return train("images.jsonl", SMOL_VLM)

    levels = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12)]
    job.write_text("\n".join(["a0: &a0 [x]", *levels]))
    yield "alias bomb", ["train", str(job)]
    for name in data_files(folder):
        yield f"{name} ({(folder / name).stat().st_size:,} bytes)", train(name)
        (folder / name).unlink()

    (folder / "million.jsonl").write_text('{"prompt": "q", "completion": "a"}\n' * 1_000_000)
    yield "a million rows with repeat: 1000", train({"path": "million.jsonl", "repeat": 1000})

    # Images are read once the model's processor has loaded, so a missing one shows what start-up takes.
    yield "a missing image, for comparison", with_images(["missing.bmp"])
    Image.new("RGB", (4500, 4500)).save(folder / "large.bmp")
    yield "a row that names a 58 MiB image 100 times", with_images(["large.bmp"] * 100)

    datasets = [{"path": f"set-{number}.jsonl", "type": "alpaca"} for number in range(2000)]
    job.write_text(json.dumps({"base_model": SMOL, "datasets": datasets}))
    yield "import of 2,000 data sets, which is within the limits", ["import", str(job)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in commands(Path(folder)):
            if not is_chosen(name):
                continue
            started = time.perf_counter()
            command = [sys.executable, "-c", CAPPED, *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            seconds = time.perf_counter() - started
            costs = done.stdout.strip().rpartition("\n")[2]
            print(f"== {name}: exit {done.returncode}, {seconds:.1f} s, {costs}\n{done.stderr.strip()}", flush=True)


if __name__ == "__main__":
    main()
