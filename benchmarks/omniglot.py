"""ResNet-50 on Omniglot's five alphabets beside a plain torch loop, and the memory at ten times the images."""

import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import rivals
import torch
import transformers as tf
from common import parser, run_job
from PIL import Image

MODEL, SIZE, BATCH, RATE, EPOCHS = "microsoft/resnet-50", 112, 32, 1e-3, 3
FIRST_HELD_OUT = 17  # of each character's 20 drawings


def unpack(data: Path, folder: Path) -> None:
    with zipfile.ZipFile(data / "omniglot/images_background_small1.zip") as archive:
        for name in (name for name in archive.namelist() if name.endswith(".png")):
            _, alphabet, _, file = name.split("/")
            target = folder / ("test" if int(file[-6:-4]) >= FIRST_HELD_OUT else "train") / alphabet / file
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(archive.read(name))


def job_of(folder: Path) -> dict:
    model = {"path": MODEL, "batch_norm": "batch", "processor": {"size": {"shortest_edge": SIZE}}}
    train = {"batch_size": BATCH, "epochs": EPOCHS, "learning_rate": RATE, "warmup": 0.1, "precision": "fp32"}
    return {"objective": "classify", "model": model, "data": {"train": str(folder / "train")}, "train": train}


def plain_loop(folder: Path) -> tuple[float, float]:
    """Returns the accuracy, and the images a second."""
    torch.manual_seed(0)
    classes = sorted(path.name for path in (folder / "train").iterdir())
    processor = tf.AutoImageProcessor.from_pretrained(MODEL, size={"shortest_edge": SIZE})
    model = tf.AutoModelForImageClassification.from_pretrained(MODEL, num_labels=5, ignore_mismatched_sizes=True)

    def collate(files: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt").pixel_values
        return pixels, torch.tensor([classes.index(file.parent.name) for file in files])

    def loader(split: str) -> torch.utils.data.DataLoader:
        files = sorted((folder / split).rglob("*.png"))
        return torch.utils.data.DataLoader(files, BATCH, shuffle=split == "train", collate_fn=collate)

    batches, optimizer = loader("train"), torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    schedule = tf.get_cosine_schedule_with_warmup(optimizer, EPOCHS * len(batches) // 10, EPOCHS * len(batches))
    started = time.perf_counter()
    model.train()
    for pixels, labels in (batch for _ in range(EPOCHS) for batch in batches):
        model(pixels, labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    speed = EPOCHS * len(batches.dataset) / (time.perf_counter() - started)
    with torch.no_grad():
        right = torch.cat([model.eval()(pixels).logits.argmax(-1) == labels for pixels, labels in loader("test")])
    return right.float().mean().item(), speed


def compare(data: Path, folder: Path) -> None:
    unpack(data, folder)
    lines, metrics = run_job(job_of(folder), folder / "runs", f"data.eval={folder / 'test'}")
    speed = sum(line["target_tokens"] for line in lines) / metrics["seconds"]
    waiting = f"{metrics['data_share']:.2%} waiting for data"
    print(f"raytrain: accuracy {metrics['eval_accuracy']:.2%}, {speed:.1f} images/s, {waiting}", flush=True)
    accuracy, speed = rivals.in_a_new_process(plain_loop, folder)
    print(f"plain loop: accuracy {accuracy:.2%}, {speed:.1f} images/s")


def memory(folder: Path) -> None:
    """Omniglot's files are too small to show growth, so these are noise, of 0.75 MB each. A run reads them all."""
    random = np.random.default_rng(0)
    for count in (100, 1000):
        for number in range(count):
            file = folder / f"{count}/train/{number % 5}/{number}.bmp"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (500, 500, 3), np.uint8)).save(file)
        small = ["train.epochs=1", "train.batch_size=20", "model.processor.size.shortest_edge=32"]
        _, metrics = run_job(job_of(folder / str(count)), folder / f"runs-{count}", *small)
        print(f"{count:,} images: {metrics['peak_memory_bytes'] >> 20:,} MiB", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("part", choices=["compare", "memory"])
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part == "compare":
            compare(arguments.data, Path(folder))
        else:
            memory(Path(folder))


if __name__ == "__main__":
    main()
