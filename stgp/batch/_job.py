"""One slide, or the joint fit of several, from its files to its outputs."""

import gc
import json
import time
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import infer_dtype, is_numeric_dtype

import stgp
from stgp._data.lookup import get_entry
from stgp._data.store import plain
from stgp._io.sheet import Slide
from stgp.batch._options import BatchOptions, SharedReference, columns_read
from stgp.batch._outputs import RECORD_KEY, files_for, markers_file, write_csv, write_h5ad, write_text
from stgp.batch._sheet_columns import add_sheet_columns

_EXPECTED_ERRORS = (ValueError, KeyError, TypeError, OSError, MemoryError, FloatingPointError)


@dataclass(frozen=True)
class Job:
    name: str
    slides: tuple[Slide, ...]
    out: Path
    options: BatchOptions
    fingerprint: str


@dataclass(frozen=True)
class Outcome:
    """`figures` are the further columns of the summary, and `thumbnail` and `shared_domains` are for the index."""

    ok: bool
    message: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    thumbnail: str = ""
    shared_domains: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Outcome":
        shared_domains = json.loads(record.get("shared_domains", "{}"))
        return cls(True, str(record["message"]), dict(record["figures"]), str(record["thumbnail"]), shared_domains)

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        message = str(error) or type(error).__name__
        if not isinstance(error, _EXPECTED_ERRORS):
            where = [f" (at {frame.filename}:{frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
            message = f"{type(error).__name__}: {error}{''.join(where[-1:])}"
        return cls(False, " ".join(message.split()))


def run_job(job: Job, device: str, progress: bool = False) -> Outcome:
    try:
        return _fit_and_write(job, device, progress)
    except Exception as error:
        return Outcome.of_error(error)
    finally:
        # AnnData and figures hold reference cycles, which would keep this slide in memory beside the next.
        gc.collect()


def _fit_and_write(job: Job, device: str, progress: bool) -> Outcome:
    from stgp.batch import _heldout, _report, _shared_domains

    started, options = time.monotonic(), job.options
    fit_options: dict[str, Any] = options.model | {"device": device, "progress": progress}
    key = fit_options["key_added"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if is_joint := len(job.slides) > 1:
            (adata, slide_n), fit_options["library_key"] = _read_together(job.slides, options), "sample"
        else:
            adata = _read(job.slides[0], options)
            slide_n = np.zeros(adata.n_obs, dtype=int)
        rows, reference = [slide.annotations for slide in job.slides], None
        if options.reference is None:
            add_sheet_columns(adata, rows, slide_n, columns_read(options.model))
            _fit(adata, fit_options, None)
            if options.domains:
                stgp.tl.domains(adata, options.n_domains, key=key, rng=fit_options["rng"])
        else:
            reference = _read_reference(options.reference)
            read_by_fit = columns_read(reference.uns[key]["params"] | options.model)
            add_sheet_columns(adata, [{"sample": job.name} | rows[0]], slide_n, read_by_fit)
            _fit(adata, fit_options, reference, [f"{key}_domain", *options.reference.carry])
        if options.spatial_genes:
            stgp.tl.spatial_genes(adata, key=key)
        if options.markers:
            _find_markers(adata, key)
    notes = list(dict.fromkeys(" ".join(str(w.message).split()) for w in caught if w.category is UserWarning))

    with warnings.catch_warnings(action="ignore"):
        heldout = None
        if options.calibration:
            try:
                heldout = _heldout.calibrate(adata, key, lambda train: _fit(train, fit_options, reference))
            except (ValueError, KeyError) as error:
                notes.append(f"No held-out calibration: {Outcome.of_error(error).message}")
        shared_domains = {}
        if is_joint or reference is not None:
            shared_domains = _shared_domains.describe_domains(adata, key, [slide.name for slide in job.slides], slide_n)
        report = _report.Report(job.name, adata, key, heldout, options.reference)
        record = {
            "fingerprint": job.fingerprint,
            "message": " ".join(notes),
            "figures": report.figures | {"seconds": round(time.monotonic() - started, 1)},
            "thumbnail": report.thumbnail(),
            # As JSON, because a slide's name may not be a valid key in an h5ad file.
            "shared_domains": json.dumps(shared_domains),
        }
        adata.uns[RECORD_KEY] = plain(record)
        h5ad, html = files_for(job.out, job.name)
        write_h5ad(h5ad, adata)
        if options.markers:
            write_csv(markers_file(job.out, job.name), report.markers, ("group", "gene"))
        write_text(html, report.render(job.slides, options.described() | fit_options, notes, job.fingerprint))
    return Outcome.of_record(record)


def _fit(adata: AnnData, options: dict[str, Any], reference: AnnData | None, carry: Iterable[str] = ()) -> None:
    if reference is None:
        stgp.tl.fit_mogp(adata, **options)
    else:
        others = {name: value for name, value in options.items() if name != "key_added"}
        stgp.tl.ingest(adata, reference, obs=list(carry), key=options["key_added"], **others)


def _read_reference(shared: SharedReference) -> AnnData:
    reference = stgp.read(shared.file)
    if reference.uns[RECORD_KEY]["fingerprint"] != shared.fingerprint:
        raise ValueError(f"Another batch has replaced {shared.file}. Give each batch its own output folder.")
    return reference


def _find_markers(adata: AnnData, key: str) -> None:
    """The fit is worth keeping even where it has no markers, as with one domain or values that are not counts."""
    try:
        stgp.tl.markers(adata, key=key)
    except ValueError as error:
        warnings.warn(f"No markers: {error}", stacklevel=1)


def _read(slide: Slide, options: BatchOptions) -> AnnData:
    return stgp.read(slide.path, bin_size=options.bin_size, coordinates=slide.coordinates)


def _read_together(slides: tuple[Slide, ...], options: BatchOptions) -> tuple[AnnData, np.ndarray]:
    """The genes that all slides have, with each spot's slide in `obs["sample"]`; and each spot's index in `slides`."""
    parts, images, library_key = [], {}, options.model["library_key"]
    for slide in slides:
        adata = _read(slide, options)
        adata.var_names_make_unique()
        names = np.full(adata.n_obs, slide.name, dtype=object)
        if library_key is not None and (library_key in adata.obs or library_key not in slide.annotations):
            names += ": " + get_entry(adata.obs, library_key, "adata.obs").astype(str).to_numpy(dtype=object)
        elif len(views := adata.uns.get("spatial", {})) == 1 and "/" not in slide.name:
            images[slide.name] = next(iter(views.values()))
        adata.obs = adata.obs.rename(columns={"sample": "sample_in_input"}).assign(sample=names)
        parts.append(adata)
    _unify_labels(parts)
    joint = anndata.concat(parts, keys=[slide.name for slide in slides], index_unique=":", merge="same")
    if joint.n_vars == 0:
        raise ValueError("The slides have no gene in common. Name their genes in the same way, or fit them apart.")
    if lost := len(set().union(*(part.var_names for part in parts))) - joint.n_vars:
        warnings.warn(f"{lost} genes that some slides lack are left out, and {joint.n_vars} remain.", stacklevel=1)
    joint.obs["sample"] = pd.Categorical(joint.obs["sample"], categories=joint.obs["sample"].unique())
    if images:
        joint.uns["spatial"] = images
    return joint, np.repeat(np.arange(len(parts)), [part.n_obs for part in parts])


def _unify_labels(parts: list[AnnData]) -> None:
    """A column that is text on one slide (section `007`) becomes text where it was read as numbers (`12`)."""
    labels = {name for part in parts for name in part.obs if infer_dtype(part.obs[name].to_numpy()) == "string"}
    for part in parts:
        for name in labels.intersection(part.obs):
            if is_numeric_dtype(column := part.obs[name]):
                part.obs[name] = pd.Categorical(column.convert_dtypes().astype(object).map(str).where(column.notna()))
