"""Draw, complete, continue and caption with the trained model: python examples/digits/draw.py FOLDER"""

import argparse
from pathlib import Path

import corpus
import numpy as np
import PIL.Image
import PIL.ImageDraw

import unspool
from unspool.media import Image, ImageBlock, MediaVocab, Text, Video

SCALE, CELL, MARGIN = 6, 58, 190
SAMPLING = {"temperature": 1.0, "seed": 0, "negative_prompt": "", "guidance_on": "visual"}


def draw(engine, vocab, scale):
    """Two images of each digit, as two rows."""
    results = engine.generate_batch(corpus.NAMES, constraint=Image(vocab), n=2, guidance_scale=scale, **SAMPLING)
    return [[result.candidates[row].value[0] for result in results] for row in range(2)]


def complete(engine, vocab, name, top_rows):
    prompt = engine.encode(name) + vocab.image_tokens(top_rows)
    return engine.generate(prompt, constraint=Image(vocab), guidance_scale=2, **SAMPLING).value[0]


def continue_clip(engine, vocab, caption, first_frame):
    prompt = engine.encode(caption) + vocab.video_tokens([first_frame], close=False)
    return engine.generate(prompt, constraint=Video(vocab, frames=corpus.CLIP_FRAMES)).value[0]


def draw_clip(engine, vocab, caption):
    constraint = Video(vocab, frames=corpus.CLIP_FRAMES)
    return engine.generate(caption, constraint=constraint, guidance_scale=2, **SAMPLING).value[0]


def caption(engine, vocab, image):
    return engine.generate(
        engine.encode("") + vocab.image_tokens(image), constraint=Text(vocab), max_tokens=4
    ).text.strip()


def tinted(block, given):
    """The block's pixels, in blue where the prompt held them."""
    pixels = block.pixels()
    pixels[given] = 40 + pixels[given] * 0.76
    pixels[given, ..., 2] = 255
    return pixels


def save_sheet(rows, path):
    """Each row is a label and its cells, which are pixels, words or None."""
    sheet = PIL.Image.new("RGB", (MARGIN + 10 * CELL, CELL * len(rows) + 10), "#eeeeee")
    pen = PIL.ImageDraw.Draw(sheet)
    for row, (label, cells) in enumerate(rows):
        top = 10 + row * CELL
        pen.text((10, top + 4 * SCALE), label, "black", anchor="lm", font_size=13)
        for column, cell in enumerate(cells):
            left = MARGIN + column * CELL
            if isinstance(cell, str):
                pen.text((left + 4 * SCALE, top + 4 * SCALE), cell, "black", anchor="mm", font_size=15)
            elif cell is not None:
                sheet.paste(PIL.Image.fromarray(cell).resize((8 * SCALE, 8 * SCALE), PIL.Image.NEAREST), (left, top))
    sheet.save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    engine, vocab = unspool.load(folder, backend="native"), MediaVocab.load(folder)
    _, held_out, _, labels = corpus.split()
    unseen = [held_out[np.argmax(labels == digit)] for digit in range(10)]

    rows = [
        (f"From text, guidance {scale}", [block.pixels() for block in blocks])
        for scale in (1, 3)
        for blocks in draw(engine, vocab, scale)
    ]
    halves = [complete(engine, vocab, name, image[:4]) for name, image in zip(corpus.NAMES, unseen, strict=True)]
    rows.append(("Top half given", [tinted(block, slice(4)) for block in halves]))

    three = continue_clip(engine, vocab, "three moving right", unseen[3])
    six = continue_clip(engine, vocab, "six moving up", unseen[6])
    rows.append(("First frame given:\nthree right, six up", [*tinted(three, 0), None, None, *tinted(six, 0)]))
    two, seven = draw_clip(engine, vocab, "two moving left"), draw_clip(engine, vocab, "seven moving down")
    rows.append(("Clips from text:\ntwo left, seven down", [*two.pixels(), None, None, *seven.pixels()]))

    rows.append(("Held-out images", [tinted(ImageBlock(image, vocab.palette), slice(8)) for image in unseen]))
    rows.append(("Their captions", [caption(engine, vocab, image) for image in unseen]))

    save_sheet(rows, folder / "digits.png")
    halves[7].save(folder / "seven.png", scale=16)
    two.save(folder / "two.gif", scale=16)
    print(f"Wrote digits.png, seven.png and two.gif to {folder}")


if __name__ == "__main__":
    main()
