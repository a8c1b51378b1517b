"""Runs client.py at two sites under FLARE's stock FedAvg: python examples/own_loop/job.py WORKSPACE"""

import os
import sys
from pathlib import Path

from digits import Net
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    recipe = FedAvgRecipe(model=Net(), min_clients=2, num_rounds=4, train_script=str(HERE / "client.py"))
    recipe.execute(SimEnv(num_clients=2, num_threads=2, workspace_root=str(Path(sys.argv[1]).resolve())))
