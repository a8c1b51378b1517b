"""The adapter to NVIDIA FLARE: the only code that imports nvflare."""
