"""Components that a kit's `resources.json` names. FLARE's long-lived processes load them: no torch."""

from pathlib import Path
from typing import Any

from nvflare.app_common.resource_managers.gpu_resource_manager import GPUResourceManager
from nvflare.app_common.storages.filesystem_storage import FilesystemStorage
from nvflare.fuel.utils.gpu_utils import get_host_gpu_ids

from silonorm.flare.internals import visible_gpus


class GpusIfAny(GPUResourceManager):
    """Grants a job's request from the visible GPUs. With none, the job starts anyway, on the CPU.

    FLARE's own manager would leave the job waiting for ever.
    """

    def __init__(self) -> None:
        visible = visible_gpus(get_host_gpu_ids())
        super().__init__(num_of_gpus=len(visible), mem_per_gpu_in_GiB=0, expiration_period=300)

    def _check_required_resource_available(self, resource_requirement: dict[str, Any]) -> bool:
        return not self.resources or super()._check_required_resource_available(resource_requirement)


class KitStorage(FilesystemStorage):
    """Storage inside the server's kit, wherever that is unpacked. FLARE's default is under /tmp."""

    def __init__(self, root_dir: str) -> None:
        # The server's working directory is its kit.
        super().__init__(str(Path(root_dir).absolute()))
