"""The built-in task, which needs no download: printed digits to handwritten digits.

The handwritten digits are scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cowa_plugin.data.domain import Domain

# The matplotlib fonts that have digits. The list is explicit, so that a new font changes no result.
FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSans-BoldOblique"),
    *("DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSansMono-Oblique", "DejaVuSansMono-BoldOblique"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSerif-BoldItalic"),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "STIXGeneralBolIta"),
    *("cmb10", "cmr10", "cmss10", "cmtt10"),
)
SAMPLES_PER_FONT_AND_DIGIT = 20
CANVAS_SIZE = 64
WARP_GRID_SIZE = 5
WARP_STD = 3.0  # Pixels.
MAX_ROTATION = 15.0  # Degrees.
BITMAP_SIZE = 32  # UCI's 8 x 8 digits are bitmaps of this size, sum-pooled over 4 x 4 blocks.


def load_handwritten_digits() -> Domain:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    return Domain(tuple(map(Image.fromarray, pixels)), tuple(map(str, digits.target)))


def render_printed_digits() -> Domain:
    """Render each digit in each font, with a random stroke width, elastic warp, rotation and aspect ratio."""
    import matplotlib

    rng = np.random.default_rng(0)
    images, labels = [], []
    for name in FONTS:
        font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), 40)
        for digit in "0123456789":
            glyphs = [_render_glyph(digit, font, stroke_width) for stroke_width in (0, 1, 2)]
            images += [
                _distort_glyph(glyphs[rng.integers(len(glyphs))], rng)
                for _ in range(SAMPLES_PER_FONT_AND_DIGIT)
            ]
            labels += [digit] * SAMPLES_PER_FONT_AND_DIGIT
    return Domain(tuple(images), tuple(labels))


def _render_glyph(digit: str, font: ImageFont.FreeTypeFont, stroke_width: int) -> Image.Image:
    canvas = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE))
    ImageDraw.Draw(canvas).text(
        (CANVAS_SIZE / 2, CANVAS_SIZE / 2), digit, 255, font, anchor="mm", stroke_width=stroke_width
    )
    return canvas


def _distort_glyph(glyph: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply a random elastic warp and rotation, then crop and downsample to the UCI format."""
    grid = rng.normal(0, WARP_STD, (2, WARP_GRID_SIZE, WARP_GRID_SIZE)).astype(np.float32)
    displacements = [Image.fromarray(axis).resize(glyph.size, Image.Resampling.BICUBIC) for axis in grid]
    rows, columns = (
        (np.indices(glyph.size) + np.array(displacements)).round().clip(0, CANVAS_SIZE - 1).astype(int)
    )
    warped = Image.fromarray(np.asarray(glyph)[rows, columns]).rotate(
        rng.uniform(-MAX_ROTATION, MAX_ROTATION)
    )
    width = int(rng.integers(16, 25))
    cropped = warped.crop(warped.getbbox()).resize((width, BITMAP_SIZE), Image.Resampling.BILINEAR)
    bitmap = Image.new("L", (BITMAP_SIZE, BITMAP_SIZE))
    bitmap.paste(cropped, ((BITMAP_SIZE - width) // 2, 0))
    return bitmap.reduce(4)
