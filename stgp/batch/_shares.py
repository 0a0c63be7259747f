"""Each sample's share of each shared domain, for the index and as a table."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from stgp._io.sheet import Slide, free_name
from stgp.batch._outputs import write_csv


@dataclass(frozen=True)
class DomainShares:
    domains: list[str]
    colours: list[str]
    samples: list[dict[str, Any]]

    @classmethod
    def gather(cls, slides: list[Slide], descriptions: Iterable[dict[str, Any]]) -> Self:
        """From what `describe_domains` gave for the joint fit, or for each slide on one reference."""
        domains, colours = [], []
        described: dict[str, dict[str, Any]] = {}
        for description in filter(None, descriptions):
            domains, colours = description["domains"], description["colours"]
            described |= description["slides"]
        samples = []
        for slide in (slide for slide in slides if slide.name in described):
            n_spots = sum(counts := described[slide.name]["counts"])
            shares = {"n_spots": n_spots, "shares": [count / n_spots for count in counts]}
            samples.append(described[slide.name] | shares | {"name": slide.name, "annotations": slide.annotations})
        return cls(domains, colours, samples)

    def write(self, path: Path) -> None:
        figures = pd.DataFrame(
            [[row["n_spots"], round(row["confidence"], 4), *row["shares"]] for row in self.samples],
            columns=["n_spots", "mean_confidence", *(f"domain_{name}" for name in self.domains)],
        )
        sheet = pd.DataFrame([row["annotations"] for row in self.samples])
        taken = [*figures, *sheet]
        sheet = sheet.rename(columns={name: free_name(f"{name}_in_sheet", taken) for name in sheet if name in figures})
        names = pd.Series([row["name"] for row in self.samples], name="sample", dtype=object)
        write_csv(path, pd.concat([names, sheet, figures], axis=1), ["sample", *sheet])
