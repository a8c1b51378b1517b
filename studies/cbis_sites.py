"""Cut the CBIS-DDSM mass patches into three simulated hospitals by breast density, keeping patients whole.

    python studies/cbis_sites.py data/cbis_ddsm data/cbis_sites

The source holds images.zip and labels.csv. Each site gets its own zip, label sheet and site file, and
pooled.yaml names all three sheets for the centralised yardstick. No sheet carries `assessment`.
"""

import argparse
import csv
import zipfile
from collections import defaultdict
from pathlib import Path

SITE_OF_DENSITY = {1: "fatty", 2: "scattered", 3: "dense", 4: "dense"}
COLUMNS = ["image", "patient_id", "label", "split", "site"]
SITE_FILE = """\
images: {images}
labels: {labels}
columns: {{image: image, patient: patient_id, label: label, split: split}}
shares: {{validation: 0.2}}
"""


def cut(source: Path, out: Path) -> None:
    with (source / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    # A few patients have two grades. The higher one decides.
    density: dict[str, int] = defaultdict(lambda: 1)
    for row in rows:
        density[row["patient_id"]] = max(density[row["patient_id"]], int(row["breast_density"]))
    by_site = defaultdict(list)
    for row in rows:
        row["site"] = SITE_OF_DENSITY[density[row["patient_id"]]]
        by_site[row["site"]].append(row)

    out.mkdir(parents=True, exist_ok=True)
    for site, own in sorted(by_site.items()):
        with (out / f"{site}.csv").open("w", newline="") as file:
            sheet = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            sheet.writeheader()
            sheet.writerows(own)
        with (
            zipfile.ZipFile(source / "images.zip") as everyone,
            zipfile.ZipFile(out / f"{site}.zip", "w") as images,
        ):
            for row in own:
                images.writestr(row["image"], everyone.read(row["image"]))
        (out / f"{site}.yaml").write_text(SITE_FILE.format(images=f"{site}.zip", labels=f"{site}.csv"))
        print(f"{out / site}.yaml: {len(own)} patches")
    sheets = ", ".join(f"{site}.csv" for site in sorted(by_site))
    pooled = SITE_FILE.format(images=(source / "images.zip").absolute(), labels=f"[{sheets}]")
    (out / "pooled.yaml").write_text(pooled)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    cut(**vars(parser.parse_args()))
