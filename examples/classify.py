"""Classifies a photo with ResNet-18: `python -m examples.classify [PHOTO]`."""

import json
import shutil
import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import sartor
from examples import resnet

# The statistics of ImageNet's photos, which the network was trained with.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def as_input(photo: Path) -> np.ndarray:
    """The middle square of the photo, as a normalised batch of one with its channels first."""
    with Image.open(photo) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224))
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / STD
    return pixels.transpose(2, 0, 1)[np.newaxis]


def class_names() -> dict[str, str]:
    """By class number. Copies stay beside the model, for `sartor run` and for `classify.c`."""
    config = hf_hub_download("microsoft/resnet-50", "config.json")
    copy = shutil.copyfile(config, resnet.FOLDER / "imagenet.json")
    names = json.loads(copy.read_bytes())["id2label"]
    lines = (names[str(number)] + "\n" for number in range(len(names)))
    copy.with_suffix(".txt").write_text("".join(lines), encoding="utf-8")
    return names


def main(photo: Path) -> None:
    image = as_input(photo)
    path = resnet.write_published("timm/resnet18.a1_in1k")
    names = class_names()

    start = time.perf_counter()
    model = sartor.load(path, shapes={"image": image.shape})
    load_time = time.perf_counter() - start
    [logits] = model.run({"image": image})["logits"]
    latency = statistics.median(timeit.repeat(lambda: model.run(image), number=1, repeat=10))

    powers = np.exp(logits - logits.max())
    print(f"ResNet-18 on {photo.name}:")
    for index in np.argsort(-logits)[:5]:
        print(f"  {powers[index] / powers.sum():6.1%}  {names[str(index)]}")
    backends = ", ".join(dict.fromkeys(layer.backend for layer in model.placement))
    print(f"Back end: {backends}")
    print(f"Time: {latency * 1e3:.1f} ms an inference, after {load_time:.1f} s to load and compile")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("cat.jpg"))
