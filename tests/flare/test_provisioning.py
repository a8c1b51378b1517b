"""What `nvflare provision` makes of poc/project.yml. Only files are inspected; nothing is started."""

import json

import pytest
from cryptography import x509
from nvflare.apis.fl_context import FLContext
from nvflare.apis.fl_exception import UnsafeComponentError
from nvflare.apis.workspace import Workspace
from nvflare.app_common.resource_managers import gpu_resource_manager
from nvflare.app_common.widgets.component_path_authorizer import ComponentPathAuthorizer
from nvflare.fuel.sec.authz import AuthzContext, Person
from nvflare.security.security import FLAuthorizer

from flare.real_system import HOSPITALS, provision
from silonorm.flare import layout, resources

FULL_NAME = "fl.example.org"


@pytest.fixture(scope="module")
def provisioned(tmp_path_factory):
    return provision(tmp_path_factory.mktemp("kits"), FULL_NAME)


def test_a_server_named_localhost_gets_a_warning(tmp_path):
    assert "WARNING: The server is named 'localhost'" in provision(tmp_path, "localhost")[1]


def test_a_full_name_is_in_the_certificate_and_in_every_kit(provisioned):
    kits, printed = provisioned
    assert "WARNING" not in printed
    certificate = x509.load_pem_x509_certificate((kits / FULL_NAME / "startup/server.crt").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert FULL_NAME in names.get_values_for_type(x509.DNSName)
    for hospital in HOSPITALS:
        settings = json.loads((kits / hospital / "startup/fed_client.json").read_text())
        assert settings["servers"][0]["service"]["target"] == f"{FULL_NAME}:8002"
        assert settings["client"]["connection_security"] == "mtls"


@pytest.mark.parametrize(
    ("name", "own_class"), [(FULL_NAME, layout.CONTROLLER), (HOSPITALS[0], layout.EXECUTOR)]
)
def test_a_kit_allows_our_classes_but_no_others_and_no_code(provisioned, name, own_class):
    kit = provisioned[0] / name
    authorizer, workspace = ComponentPathAuthorizer(), Workspace(str(kit))
    authorizer.authorize_component_config({"path": own_class}, workspace=workspace)
    with pytest.raises(UnsafeComponentError):
        stock = "nvflare.app_common.executors.client_api_executor.ClientAPIExecutor"
        authorizer.authorize_component_config({"path": stock}, workspace=workspace)

    rights = FLAuthorizer("hospital_a", json.loads((kit / "local/authorization.json").read_text()))
    admin = Person("admin@example.org", "coordinator", "project_admin")
    assert rights.authorize(AuthzContext("submit_job", admin, admin))[0]
    assert not rights.authorize(AuthzContext("byoc", admin, admin))[0]


def test_a_hospital_forwards_no_logs(provisioned):
    settings = json.loads((provisioned[0] / HOSPITALS[0] / "local/resources.json").read_text())
    assert settings["allow_log_streaming"] is False


@pytest.mark.parametrize(("visible", "granted"), [("", {}), ("1", {1: 0})])
def test_a_request_for_a_gpu_is_granted_with_or_without_one(visible, granted, monkeypatch):
    # What nvidia-smi would say of a machine with two GPUs.
    for module in (resources, gpu_resource_manager):
        monkeypatch.setattr(module, "get_host_gpu_ids", lambda: [0, 1])
    monkeypatch.setattr(gpu_resource_manager, "get_host_gpu_memory_total", lambda: [16384, 16384])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    manager, request = resources.GpusIfAny(), {"num_of_gpus": 1}
    enough, token = manager.check_resources(request, FLContext())
    assert enough
    assert manager.allocate_resources(request, token, FLContext()) == granted
