"""A pretend accelerator, so that the code for GPUs runs on any machine.

Its tensors keep their values on the CPU. Like a GPU's, they do not mix with the CPU's, give no NumPy array
and take no generator of the CPU's. Whatever would make the host wait for a GPU is counted. It changes torch
for the whole process, so it runs as a program: a JSON object of studies comes in, and one of findings goes
out.
"""

import json
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils import backend_registration

from silonorm.federation.local import run_locally
from silonorm.training import device
from support import largest_gap, make_study
from toys import run_meddled
from wiretap import all_models

aten = torch.ops.aten
NAME = "pretend"
# A GPU must finish its work before it can tell their result, or its shape.
TELLING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten._unique2, aten.unique_consecutive}
# Their later arguments may lie on the CPU.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

waits = Counter()


def wait():
    ours = (frame for frame, _ in traceback.walk_stack(None) if "/silonorm/" in frame.f_code.co_filename)
    frame = next(ours, None)
    waits[f"{Path(frame.f_code.co_filename).name}: {frame.f_code.co_name}" if frame else "torch"] += 1


class Pretend(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.values_on_cpu = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.values_on_cpu.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        stays = keywords["device"].type == NAME if keywords.get("device") else True
        given = []

        def unwrapped(tensor):
            given.append(tensor)
            return getattr(tensor, "values_on_cpu", tensor)

        on_cpu, named = mapped(unwrapped, arguments), mapped(unwrapped, keywords)
        require_what_a_gpu_does(operation.overloadpacket, arguments, keywords, given, stays)
        result = operation(*on_cpu, **named | ({"device": "cpu"} if named.get("device") else {}))
        changed = {id(getattr(each, "values_on_cpu", each)): each for each in given}

        def placed(values):
            if operation._schema.is_mutable and id(values) in changed:
                return reshaped(changed[id(values)])
            return cls(values) if stays else values

        return mapped(placed, result)


def mapped(change, value):
    """torch's own way of reaching the tensors in lists would take most of the tests' time."""
    if isinstance(value, dict):
        return {key: mapped(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(change, each) for each in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def require_what_a_gpu_does(operation, arguments, keywords, given, stays):
    # A single number may lie on the CPU.
    are_mixed = any(each.is_cpu and each.dim() for each in given)
    if operation is aten.copy_:
        target, source, *non_blocking = arguments
        if target.is_cpu or (source.is_cpu and not any(non_blocking)):
            wait()
    elif operation in INDEXING:
        assert not arguments[0].is_cpu, "a tensor on the CPU is indexed by one on the accelerator"
    else:
        assert not are_mixed, f"{operation} got tensors on the accelerator and on the CPU"
    assert not keywords.get("generator"), f"{operation} got a generator of the CPU's"
    if operation in TELLING or (operation is aten._to_copy and not stays):
        wait()


def reshaped(tensor):
    """After an operation in place, which may have changed its shape."""
    values = getattr(tensor, "values_on_cpu", tensor)
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = Pretend(values)
    return tensor


def install():
    """Returns the kernels that make tensors, which last as long as that object does."""
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    kernels = torch.library.Library("aten", "IMPL")
    for maker in (aten.empty.memory_format, aten.empty_strided.default):

        def make(*arguments, maker=maker, **keywords):
            return Pretend(maker(*arguments, **keywords | {"device": "cpu"}))

        kernels.impl(maker, make, "PrivateUse1")
    # These two fill a new tensor where no subclass is consulted.
    from_numbers = torch.tensor
    torch.tensor = lambda data, device=None, **keywords: from_numbers(data, **keywords).to(device)
    Pretend.new_tensor = lambda self, data: from_numbers(data, dtype=self.dtype).to(self.device)
    return kernels


def tried(keys, folder):
    """The gap from the CPU's model, and the waits in a site's last round."""
    study, found = make_study(**keys), {}

    def counting(site, request, handle):
        if (site, request.header.kind) == ("site-1", "train"):
            waits.clear()
        reply = handle(request)
        if (site, reply.header.kind) == ("site-1", "trained"):
            found["waits"] = dict(waits)
        return [reply]

    def raising(store, error):
        raise error

    run_locally(study, folder / "cpu")
    chosen = {"return_value": torch.device(NAME, 0)}
    with (
        patch.object(device, "choose_device", **chosen),
        patch("silonorm.federation.site.policy.choose_device", **chosen),
        patch("silonorm.federation.site.store.SiteStore.log_error", raising),
    ):
        run_meddled(study, folder / NAME, counting)
    return found | {"gap": largest_gap(all_models(folder / "cpu"), all_models(folder / NAME))}


if __name__ == "__main__":
    kernels, findings = install(), {}
    for name, keys in json.load(sys.stdin).items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                findings[name] = tried(keys, Path(scratch))
            except Exception:
                findings[name] = {"error": traceback.format_exc()}
    json.dump(findings, sys.stdout)
