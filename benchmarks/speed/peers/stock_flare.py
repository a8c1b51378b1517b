"""FLARE's own recipes with their defaults, in its simulator with a thread for each site.

The method `export` writes FedAvg's job folder, for POC mode.
"""

import json
import os
import sys
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.pt.recipes.scaffold import ScaffoldRecipe
from nvflare.recipe import SimEnv
from training import new_network

HERE = Path(__file__).parent


def main() -> None:
    method, work = sys.argv[1], json.loads(sys.argv[2])
    settings = Path("work.json").absolute()
    settings.write_text(
        json.dumps(work | {"method": method, "done": str(Path("rounds-done.txt").absolute())})
    )
    os.environ["PYTHONPATH"] = str(HERE)
    recipe = (ScaffoldRecipe if method == "scaffold" else FedAvgRecipe)(
        model=new_network(work),
        min_clients=2,
        num_rounds=work["rounds"],
        train_script=str(HERE / "stock_flare_site.py"),
        train_args=str(settings),
    )
    if method == "export":
        recipe.export(".")
        return
    recipe.execute(SimEnv(num_clients=2, num_threads=2, workspace_root=str(Path("workspace").absolute())))


if __name__ == "__main__":
    main()
