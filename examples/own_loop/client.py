"""A plain PyTorch site on FLARE's Client API. Three lines here and two in digits.py add BN-SCAFFOLD."""

import nvflare.client as flare
import torch
from digits import Net, site_data

from silonorm import BNScaffoldSite  # 1

STEPS = 5

flare.init()
images, labels = site_data(flare.get_site_name())
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
scaffold = BNScaffoldSite(model, optimizer)  # 2

while flare.is_running():
    model.load_state_dict(flare.receive().params)
    with scaffold.round():  # 3
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    # FLARE weighs each site by this number.
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": len(labels)}))
