"""Decodes an image file to the RGB pixels that a viewer shows, or refuses it."""

import io
import struct
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNKS_IN_USE = (b"tRNS", b"eXIf")  # beside the critical ones, whose names start with a capital
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_EXIF_MARKS = (b"Exif", b"eXIf", b"EXIF")  # in JPEG and AVIF, PNG, and WebP
_ADJUSTED = "robust_attention_adjusted"


def open_image(content: bytes) -> Image.Image:
    """Reads the size, mode and format, by content and whatever the file's suffix. It decodes nothing."""
    if content.startswith(_PNG_SIGNATURE):
        content = _without_png_metadata(content)
    return Image.open(io.BytesIO(content))


def decode_image(content: bytes, reduction: int = 1, rotate: bool = False) -> Image.Image:
    """An RGB image. Transparent parts are white, and deep samples are scaled to 8 bits.

    Args:
        reduction: 1, 2, 4 or 8. A JPEG's sides are divided by it, which decodes sooner.
        rotate: whether to turn the image as its EXIF tag says.
    """
    image = open_image(content)
    if 1 < reduction <= min(image.size):
        image.draft(None, (image.width // reduction, image.height // reduction))
    if image.format == "PNG" and "transparency" in image.info:
        _scale_transparent_colour(image)
    image.load()
    info, adjusted = image.info, False
    if image.mode == "F" or image.mode.startswith("I"):
        bits = _integer_bits(image)
        white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        adjusted = white_is_zero or not (image.mode.startswith("I;16") and bits == 16)
        image = _to_8_bits(image, bits)
        if white_is_zero:  # Pillow inverts only TIFFs of 8 bits or fewer.
            image = ImageOps.invert(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image, adjusted = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image), True
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {"exif": info.get("exif")}
    if rotate and (orientation := exif_orientation(image)):
        image, adjusted = image.transpose(_UPRIGHTING[orientation]), True
    image.info[_ADJUSTED] = adjusted
    return image


def is_plain_jpeg(header: Image.Image) -> bool:
    """ImageNet also has CMYK files, and a PNG named as a JPEG."""
    return header.format == "JPEG" and header.mode in ("RGB", "L")


def decode_plain_jpeg(content: bytes, header: Image.Image, reduction: int = 1) -> np.ndarray:
    """The pixels of `decode_image` as uint8 [H, W, 3], straight from libjpeg-turbo. Any flaw raises ValueError."""
    height, width = (-(-side // reduction) for side in (header.height, header.width))
    return simplejpeg.decode_jpeg(content, min_height=height, min_width=width, min_factor=reduction)


def was_adjusted(image: Image.Image) -> bool:
    """Whether `decode_image` blended, rescaled or turned it. A stored checksum covers this."""
    return image.info[_ADJUSTED]


def exif_orientation(image: Image.Image) -> int | None:
    """The EXIF tag that tells a viewer to turn or mirror the image, if it has one."""
    if not image.info.get("exif"):
        return None
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = exif.get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError, struct.error):  # A viewer shows such a file as it is stored.
        return None
    return orientation if orientation in _UPRIGHTING else None


def is_oriented(content: bytes) -> bool:
    """Whether a file has an EXIF tag that turns or mirrors it. False for a broken one."""
    if not any(mark in content for mark in _EXIF_MARKS):  # Opening every file would take longer than hashing it.
        return False
    try:
        return exif_orientation(open_image(content)) is not None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def _scale_transparent_colour(image: Any) -> None:
    """Pillow scales a PNG's pixels to 8 bits, and leaves its transparent colour at the file's depth."""
    stored_as = image.tile[0][3]
    if stored_as == "RGB;16B":
        raise ValueError("Pillow cannot find its transparent colour of 16 bits; an alpha channel would do")
    if stored_as in ("L;2", "L;4"):
        image.info["transparency"] *= 85 if stored_as == "L;2" else 17


def _integer_bits(image: Image.Image) -> int | None:
    """How many bits span black to white. None where the format does not say."""
    if image.format == "TIFF" and image.mode.startswith("I;16"):
        return image.tag_v2[ExifTags.Base.BitsPerSample][0]  # type: ignore[attr-defined]
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        return 16
    return None


def _to_8_bits(image: Image.Image, bits: int | None) -> Image.Image:
    """Pillow's `convert` would clip every value above 255 to white, and show floats from 0 to 1 as black."""
    values = np.asarray(image)
    if bits is not None:
        grey = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    elif image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        grey = Image.fromarray(np.round(255 * values).astype(np.uint8))
    else:
        kind = "floats outside 0 to 1" if image.mode == "F" else "signed or 32-bit integers"
        raise ValueError(f"its pixels are {kind}, which have no fixed white; 8 or 16 unsigned bits do")
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _without_png_metadata(content: bytes) -> bytes:
    """Pillow refuses a whole PNG over a large or damaged text or colour profile, which the pixels do not need."""
    parts, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        end = start + 12 + length
        if not kind[:1].islower() or kind in _PNG_CHUNKS_IN_USE:
            parts.append(content[start:end])
        start = end
    return b"".join(parts)
