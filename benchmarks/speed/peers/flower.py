"""Flower's FedAvg in its simulation, with a core for each site. It runs in an environment of its own."""

import json
import os
import sys
from pathlib import Path

# Keep Flower and Ray on this machine: no usage reports, loopback only, and a cluster file in a scratch home,
# without which Ray asks the cloud providers' metadata services where it is running.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HOME=str(Path.cwd()),
    PYTHONPATH=str(Path(__file__).parent),
)
Path("ray_bootstrap_config.yaml").write_text("{}")

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from training import Net, site_data, site_network, train


def main() -> None:
    work = json.loads(sys.argv[1]) | {"done": str(Path("rounds-done.txt").absolute())}
    site, server = ClientApp(), ServerApp()

    @site.train()
    def site_round(message: Message, context: Context) -> Message:
        network = site_network(work)
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        data = site_data(work, int(context.node_config["partition-id"]))
        train(network, data, work)
        metrics = MetricRecord({"num-examples": len(data[1])})
        return Message(
            RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics}), reply_to=message
        )

    @server.main()
    def coordinate(grid: Grid, context: Context) -> None:
        start = ArrayRecord(Net().state_dict())
        FedAvg(fraction_evaluate=0.0).start(grid, start, num_rounds=work["rounds"])

    resources = {"num_cpus": 1, "num_gpus": 0.5 if torch.cuda.is_available() else 0}
    run_simulation(server, site, num_supernodes=2, backend_config={"client_resources": resources})


if __name__ == "__main__":
    main()
