import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from robust_attention.data.images.decoding import decode_image
from robust_attention.data.images.splits import ImageData
from robust_attention.errors import UserError
from tests.layouts import encoded, picture, split_folders


def flat(value, dtype):
    return Image.fromarray(np.full((4, 4), value, dtype))


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


def png_with_transparent_colour(bits, kind, pixel, colour):
    header = struct.pack(">IIBBBBB", 1, 1, bits, kind, 0, 0, 0)
    chunks = b"IHDR" + header, b"tRNS" + colour, b"IDAT" + zlib.compress(b"\0" + pixel), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_a_transparent_colour_that_cannot_be_found_is_refused():
    with pytest.raises(ValueError, match="transparent colour of 16 bits"):
        decode_image(png_with_transparent_colour(16, 2, b"abcdef", b"abcdef"))


def long_text():
    (info := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 3_000_000, zip=True)
    return info


@pytest.mark.parametrize(
    ("content", "pixel"),
    [
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("RGBA", (4, 4), (10, 20, 30, 255))), (10, 20, 30)),
        (encoded(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (encoded(palette(), transparency=1), (255, 255, 255)),
        (encoded(palette(), "GIF", transparency=1), (255, 255, 255)),
        (encoded(Image.new("RGB", (4, 4), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (encoded(flat(0x4040, np.uint16)), (64, 64, 64)),
        (encoded(flat(0x4040, np.uint16), "TIFF"), (64, 64, 64)),
        (encoded(flat(0x4040, np.uint16), "PPM"), (64, 64, 64)),
        (encoded(flat(0.25, np.float32), "TIFF"), (64, 64, 64)),
        (encoded(Image.new("RGB", (4, 4), (10, 20, 30)), pnginfo=long_text()), (10, 20, 30)),
        (encoded(Image.new("RGB", (4, 4), (10, 20, 30)), icc_profile=bytes(3_000_000)), (10, 20, 30)),
        (encoded(flat(0x4040, np.uint16), "TIFF", tiffinfo={262: 0}), (191, 191, 191)),  # white is zero
        (png_with_transparent_colour(2, 0, b"\x40", b"\0\1"), (255, 255, 255)),
        (png_with_transparent_colour(4, 0, b"\x50", b"\0\5"), (255, 255, 255)),
    ],
    ids=range(16),
)
def test_an_image_decodes_to_what_a_viewer_shows(content, pixel):
    assert decode_image(content).getpixel((0, 0)) == pixel


@pytest.mark.parametrize("image", [flat(300.0, np.float32), flat(70_000, np.int32)], ids=["float", "integer"])
def test_an_image_without_a_fixed_white_is_refused_by_name(image):
    image.save(split_folders(Path("data")) / "val/ant/deep.tif")
    with pytest.raises(UserError, match=r"deep\.tif cannot be read .*no fixed white"):
        ImageData(root="data").validation().check_all()


def test_exif_rotation_is_on_and_can_be_switched_off():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    picture(0).save(split_folders(Path("data")) / "val/ant/0.JPEG", "JPEG", exif=exif)
    default, on, off = (ImageData(root="data", exif_rotation=one).validation().decode(0) for one in (None, True, False))
    assert default == on
    assert np.array_equal(on, np.rot90(off, -1))
