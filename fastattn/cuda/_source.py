"""What NVRTC is given."""

from importlib.resources import files


def source(family: str) -> str:
    """A family's code with the header pasted in, so that CuPy's disk cache sees changes to it."""
    code, header = (
        files("fastattn.cuda").joinpath(name).read_text("utf-8")
        for name in (f"{family}.cu", "common.cuh")
    )
    return code.replace('#include "common.cuh"', header)


def options(itemsize: int) -> tuple[str, ...]:
    """The compiler's options for float32 or float64."""
    return "--std=c++17", f"-DREAL={'double' if itemsize == 8 else 'float'}"
