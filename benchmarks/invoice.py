"""A drawn invoice: an A4 page at 150 dots an inch."""

import random

from PIL import Image, ImageDraw, ImageFont

_ITEMS = ("Copper pipe", "Ball valve", "Sealing tape", "Wall bracket", "Pressure gauge", "Labour", "Delivery")


def invoice(seed: int = 0) -> Image.Image:
    chance = random.Random(seed)
    page = Image.new("RGB", (1240, 1754), "white")
    draw = ImageDraw.Draw(page)

    def write(x: int, y: int, text: str, size: int = 30) -> None:
        draw.text((x, y), text, "black", ImageFont.load_default(size))

    write(90, 90, "Harbour Supplies Ltd", 56)
    write(90, 240, f"Invoice {chance.randrange(10_000, 100_000)}", 44)
    write(90, 310, f"Date: {chance.randrange(1, 29)} March 2025")
    draw.rectangle((80, 470, 1160, 530), "lightgrey")
    lines = [(item, chance.randrange(1, 10), chance.randrange(300, 9000) / 100) for item in _ITEMS]
    rows = [(item, str(count), f"{price:.2f}", f"{count * price:.2f}") for item, count, price in lines]
    for number, row in enumerate([("Item", "Quantity", "Price", "Amount"), *rows]):
        for x, cell in zip((90, 560, 780, 980), row, strict=True):
            write(x, 482 + 80 * number, cell)
    write(720, 1200, f"Total: {sum(count * price for _, count, price in lines):.2f} EUR", 40)
    return page
