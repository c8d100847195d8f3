"""Checks that OpenCV loads. Our dependencies install its desktop build, which needs libGL."""

import importlib

from robust_attention.errors import UserError, first_line


def require_opencv(user: str) -> None:
    """`user` is what needs it, such as "suite=corruptions"."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise UserError(
            f"{user} needs OpenCV, which does not load ({first_line(error)}); get its build for servers with "
            "`pip install --force-reinstall --no-deps opencv-python-headless`."
        ) from error
