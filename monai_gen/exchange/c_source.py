"""A small network's weights as C99 source."""

import re
from pathlib import Path

import numpy as np
from torch import nn

from monai_gen.errors import UserError
from monai_gen.exchange.tensors import named_arrays
from monai_gen.utils.output_folder import OutputFolder

_MAX_VALUES = 20_000_000
_C_TYPES = {"float32": "float", "int8": "int8_t", "int64": "int64_t"}
_HEADER = """/* Weights written by monai_gen. Arrays are row-major. */
#ifndef {upper}_H
#define {upper}_H

#include <stddef.h>
#include <stdint.h>

/* An int8 value stands for itself times scales[its place on the axis "out"]. */
typedef struct {{
    const char *name, *type, *axes;
    const void *values;
    const float *scales; /* NULL unless type is "int8_t" */
    size_t size, num_scales, rank, shape[5];
}} {prefix}_tensor;

#define {upper}_NUM_TENSORS {count}
extern const {prefix}_tensor {prefix}_tensors[{upper}_NUM_TENSORS];

{declarations}

#endif
"""


def _identifier(name: str) -> str:
    return re.sub(r"^(?=\d)|[^A-Za-z0-9]", "_", name)


def _literals(values: np.ndarray) -> str:
    # Nine significant digits give back every float32 exactly.
    words = [f"{x:.8e}f" if values.dtype.kind == "f" else str(x) for x in values.ravel().tolist()]
    return ",\n".join("    " + ", ".join(words[start : start + 8]) for start in range(0, len(words), 8))


def save_c_source(network: nn.Module, stem: Path | str, *, int8: bool = False) -> None:
    """Write ``STEM.h`` and ``STEM.c``: each array and its size, and a table of their names, shapes and scales.

    Args:
        network: any module of convolutions, linear layers, embeddings and norms, with up to 20 million values.
        stem: the path of both files, without a suffix.
        int8: store kernels and weight matrices in 8 bits.

    Example::

        save_c_source(ModelFolder.open("output").network("unet"), "firmware/unet", int8=True)
    """
    stem, arrays = Path(stem), named_arrays(network, int8=int8)
    if (total := sum(array.values.size for array in arrays.values())) > _MAX_VALUES:
        raise UserError(
            f"{stem.name} has {total:,} values, and C source is for up to {_MAX_VALUES:,}. Use npy or onnx."
        )
    prefix, declarations, definitions, rows = _identifier(stem.name), [], [], []
    symbols: dict[str, str] = {}
    for name, array in arrays.items():
        symbol = f"{prefix}_{_identifier(name)}"
        if symbols.setdefault(symbol.upper(), name) != name:
            raise UserError(f"'{name}' and '{symbols[symbol.upper()]}' would have the same name in C. Rename a layer.")
        for own, values in ((symbol, array.values), (f"{symbol}_scales", array.scale)):
            if values is not None:
                variable = f"const {_C_TYPES[values.dtype.name]} {own}[{own.upper()}_SIZE]"
                declarations.append(f"#define {own.upper()}_SIZE {values.size}\nextern {variable};")
                definitions.append(f"{variable} = {{\n{_literals(values)}\n}};")
        scales, count = ("NULL", 0) if array.scale is None else (f"{symbol}_scales", array.scale.size)
        shape = ", ".join(map(str, array.values.shape or [0]))
        rows.append(
            f'    {{"{name}", "{_C_TYPES[array.values.dtype.name]}", "{" ".join(array.axes)}", {symbol}, {scales}, '
            f"{array.values.size}, {count}, {array.values.ndim}, {{{shape}}}}},"
        )
    header = _HEADER.format(prefix=prefix, upper=prefix.upper(), count=len(rows), declarations="\n".join(declarations))
    table = f"const {prefix}_tensor {prefix}_tensors[{prefix.upper()}_NUM_TENSORS] = {{"
    source = "\n".join([f'#include "{stem.name}.h"\n', *definitions, "", table, *rows, "};\n"])
    folder, files = OutputFolder(stem.parent), {f"{stem.name}.h": header, f"{stem.name}.c": source}
    with folder.turn():
        folder.check(files)
        for name, text in files.items():
            folder.write_bytes(name, text.encode())
