"""The `convert` and `export` commands: write a checkpoint in another format."""

import logging

from ..export import conversion, onnx_export
from .parser import Arguments


def run_convert(arguments: Arguments) -> None:
    """Write MODEL to --out as a standard model directory, and print that path."""
    conversion.convert(arguments.pop("model"), **arguments)
    print(arguments["out"])


def run_export(arguments: Arguments) -> None:
    """Write MODEL to --out as an ONNX file, and print that path."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns about each missing torchvision operator
    output_path = arguments.pop("out")
    onnx_export.export_onnx(arguments.pop("model"), output_path, **arguments)
    print(output_path)
