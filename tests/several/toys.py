"""Small models with several inputs and outputs, and data for them."""

import numpy as np

from tests.command_line import noise, save_image

# The example in the manual.
PAIRS = """\
shared block encoder { conv 16 3; relu; global_avgpool }   # every use has the same weights

left: input 3x32x32
a: encoder
right: input 3x32x32
b: encoder
both: map (abs(a - b))
dense 2; softmax; output same
from both; dense 1; output distance

train {
  loss cross_entropy on=same
  loss (abs(prediction - target) ** 1.5) on=distance weight=0.1
}
"""
PETS = """\
photo: input 1x4x6
conv 4 3 pad=same; batchnorm; features: relu
flatten; seen: dense 6
extra: input 2
concat seen; both: tanh
dense 3; softmax; output kind
from both; dense 1; output age
train { batch 8; epochs 3; optimizer adam lr=0.03; loss huber on=age weight=0.5 }
"""
SCENES = """\
input 3x6x8
features: conv 4 1
conv 3 1; softmax; output mask
from features; global_avgpool; dense 2; output light
train { batch 8; epochs 8; optimizer adam lr=0.1 }
"""
KINDS = np.array(["cat", "dog", "eel"])


def pets(count, seed=0):
    """A bright row tells the kind, and the first extra value the age."""
    random, kind = np.random.default_rng(seed), np.arange(count) % 3
    photo, extra = random.integers(0, 100, (count, 1, 4, 6), np.uint8), random.normal(5, 2, (count, 2)).round(3)
    photo[np.arange(count), 0, kind] += 150
    return {"photo": photo, "extra": extra}, {"kind": kind, "age": (extra[:, 0] - 5) / 2}


def with_gaps(y):
    """Without a third of the ages and a quarter of the kinds."""
    rows = np.arange(len(y["age"]))
    return {"kind": np.where(rows % 4 == 1, np.nan, y["kind"]), "age": np.where(rows % 7 < 2, np.nan, y["age"])}


def write_pets(folder, count):
    """As pets.csv with gaps, beside the photos. Gives the arrays without the gaps."""
    x, y = pets(count)
    gaps, lines = with_gaps(y), ["id,photo,weight,kind,height,age,owner"]
    for row, (photo, (weight, height), kind, age) in enumerate(zip(*x.values(), *gaps.values(), strict=True)):
        save_image(folder / "photos" / f"{row}.png", photo[0])
        cells = "" if np.isnan(kind) else KINDS[int(kind)], "NA" if np.isnan(age) else f"{age:.4f}"
        lines.append(f"p{row},photos/{row}.png,{weight},{cells[0]},{height},{cells[1]},o{row // 3}")
    (folder / "pets.csv").write_text("\n".join(lines))
    return x, y


def write_scenes(folder, count):
    """A pixel's class is its brightest channel, and every other scene is dark."""
    images, lines = noise(count, 3, 6, 8), ["image,mask,light"]
    images[1::2] //= 2
    for row, pixels in enumerate(images):
        save_image(folder / "scenes/images" / f"{row:02}.png", pixels)
        save_image(folder / "scenes/mask" / f"{row:02}.png", pixels.argmax(axis=0).astype(np.uint8))
        lines.append(f"images/{row:02}.png,mask/{row:02}.png,{('day', 'night')[row % 2]}")
    (folder / "scenes/scenes.csv").write_text("\n".join(lines))
    return images, images.argmax(axis=1)
