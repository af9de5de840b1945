"""What the launcher and the processes under it must agree on."""

# The back end uses PyTorch's private interfaces, so it fits only the releases it was tested with.
TORCH_RELEASES = ("2.13.0", "2.14.1")

# Environment variables: the file that holds the machine, and the folder of the libraries.
MACHINE_VARIABLE = "TRIMTAB_EMULATOR"
LIBRARIES_VARIABLE = "TRIMTAB_EMULATOR_LIBRARIES"
# Set for --realistic; state.cpp reads it.
REALISTIC_VARIABLE = "TRIMTAB_EMULATOR_REALISTIC"
# Followed by a kind of error, for the text of a real card; state.cpp reads it.
ERROR_VARIABLE = "TRIMTAB_EMULATOR_ERROR_"

DRIVER_LIBRARY = "libtrimtab_driver.so"
CUDA_LIBRARY = "libcuda.so.1"
BACKEND_LIBRARY = "libtrimtab_backend.so"

MAX_GPUS = 16  # kMaxGpus in machine.h


def fits(version: str, cuda: str | None) -> bool:
    """PyTorch's own CPU builds end in "+cpu". Others, such as conda-forge's, only lack CUDA."""
    return cuda is None and version.removesuffix("+cpu") in TORCH_RELEASES
