"""Controllers that act without torch or this package. Each format is written from a `Controller`."""

from torchrl_fe.laws.controller import Controller
from torchrl_fe.support.checks import require_choice
from torchrl_fe.support.outputs import FileKind, FilePath, replacing, require_writable, starts_as

# The first fields of the message are the version of the format and the name of its producer.
ONNX_FILE = FileKind("an ONNX controller", ".onnx".__eq__, ".onnx", starts_as(rb"\x08.\x12\ntorchrl_fe"))


def export(controller: Controller, path: FilePath, precision: str) -> None:
    """Write the format that the name ends in."""
    from torchrl_fe.export.onnx.model import onnx_model  # it loads onnx

    require_choice("precision", precision, ("float32", "float64"))
    require_writable(path, ONNX_FILE)
    model = onnx_model(controller, precision)
    with replacing(path, ONNX_FILE) as draft:
        draft.write_bytes(model.SerializeToString())
