"""Draws the pictures in this folder, and writes a question about each training picture."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

HERE, SIDE = Path(__file__).parent, 64
SHAPES = {"triangle": 3, "square": 4, "circle": 40}  # the number of corners
COLOURS = ["red", "green", "blue"]

generator, rows = random.Random(0), []
for split, count in (("train", 12), ("test", 4)):
    for number in range(count):
        for shape, corners in SHAPES.items():
            radius, colour = generator.randint(14, 24), generator.choice(COLOURS)
            centre = [generator.randint(radius, SIDE - radius) for _ in range(2)]
            image = Image.new("RGB", (SIDE, SIDE), "white")
            ImageDraw.Draw(image).regular_polygon((*centre, radius), corners, generator.randrange(90), colour)
            name = f"{split}/{shape}/{number}.png"
            (HERE / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(HERE / name)
            if split == "train":
                rows.append({"image": name, "prompt": "What is this?", "completion": f"A {colour} {shape}."})
(HERE / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
